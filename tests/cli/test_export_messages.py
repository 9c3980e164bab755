"""A source or an input that cannot be read is refused with its cause."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.models.architectures import DECODER, build
from tests.models.checkpoints import bert, configure, save, tokenizer

pytestmark = pytest.mark.usefixtures("folder")
POINTER = b"version https://git-lfs.github.com/spec/v1\n"
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}".encode()


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    save(root / "bert", bert(), tokenizer())
    save(root / "llama", transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)))
    save(root / "dino", build("Dinov2")[0], transformers.ViTImageProcessorPil())
    return root


@pytest.fixture
def refusal(vkpte):
    def call(*arguments):
        result = vkpte("export", *arguments, "-o", "m.pte")
        assert result.status == 1 and not Path("m.pte").exists()
        return result.err

    return call


@pytest.mark.parametrize(
    ("model", "file", "change", "cause"),
    [
        ("bert", "model.safetensors", lambda _: POINTER, ": it is a Git LFS pointer"),
        ("llama", "model.safetensors", lambda _: POINTER, ": it is a Git LFS pointer"),
        ("bert", "model.safetensors", lambda data: data[:-9], " is damaged or cut short"),
        ("bert", "model.safetensors", lambda _: b"", ": it is empty"),
        ("bert", "config.json", lambda _: b"<!DOCTYPE html>", ": it is a web page"),
        ("bert", "config.json", lambda data: BOM + data, " is not JSON"),
        ("bert", "tokenizer.json", lambda _: POINTER, ": it is a Git LFS pointer"),
        ("bert", "tokenizer_config.json", lambda data: BOM + data, " is not JSON"),
        ("dino", "preprocessor_config.json", lambda data: BOM + data, " is not JSON"),
    ],
)
def test_a_damaged_file_is_named(model, file, change, cause, checkpoints, refusal):
    path = Path(shutil.copytree(checkpoints / model, "hf"), file)
    path.write_bytes(change(path.read_bytes()))
    assert file + cause in refusal("hf")


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_a_weight_that_the_configuration_disagrees_with(model, checkpoints, refusal):
    configure(Path(shutil.copytree(checkpoints / model, "hf")), intermediate_size=40)
    message = refusal("hf")
    assert "config.json and the weights disagree in 3 shapes" in message
    assert "48] in the checkpoint" in message and "40] by config.json" in message


def test_a_wrong_folder(checkpoints, refusal):
    assert "no such file or folder" in refusal("./models/nosuch")
    assert f"has no config.json; try {checkpoints / 'bert'}" in refusal(checkpoints)


def test_files_of_another_kind(vkpte, refusal, checkpoints):
    torch.save(torch.ones(1), "saved.pt2")
    Path("pointer.pt2").write_bytes(POINTER)
    with zipfile.ZipFile("notes.zip", "w") as archive:
        archive.writestr("notes.txt", "words")
    for name, cause in [("saved.pt2", "from torch.save"), ("pointer.pt2", "Git LFS pointer")]:
        assert cause in refusal(name)
        assert cause in vkpte("run", "base.pte", "-i", name).err
    assert "notes.zip: not a .npy or .npz file" in vkpte("run", "base.pte", "-i", "notes.zip").err
    np.save("words.npy", ["a cat"])
    assert "'input_ids' has dtype str" in refusal(checkpoints / "bert", "-i", "words.npy")


def test_no_option_is_dropped(refusal):
    np.savez("empty.npz")
    assert "empty.npz holds no arrays" in refusal("base.pt2", "-i", "empty.npz")
    assert "'a' twice" in refusal("base.pt2", "--object", "a=in.npz", "--object", "a=base.npy")
