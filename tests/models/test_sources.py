"""load_source, on folders and files that the tests make."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from serialization.errors import FileError, FormatError, InputError
from tests.export.checks import assert_runs_like, metadata
from tests.models.apart import check_model, padded_tokens
from tests.models.architectures import build
from tests.models.checkpoints import bert, configure, save
from vkpte.sources import load_source
from vulkan_backend import export


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("Llama", "T5", "Whisper", "Wav2Vec2", "Dinov2", "CLIP"):
        model = build(name)[0].bfloat16()
        model.config.use_cache = name == "Llama"
        model.save_pretrained(root / name)
    return root


SHAPES = {
    "Llama": {"input_ids": (3, 40), "attention_mask": (3, 40)},
    "T5": {"input_ids": (3, 128), "attention_mask": (3, 128), "decoder_input_ids": (3, 16)},
    "Whisper": {"input_features": (3, 80, 30), "decoder_input_ids": (3, 16)},
    "Wav2Vec2": {"input_values": (3, 16000)},
    "Dinov2": {"pixel_values": (3, 3, 32, 32)},
    "CLIP": {"input_ids": (3, 40), "attention_mask": (3, 40), "pixel_values": (3, 3, 32, 32)},
}


@pytest.mark.parametrize("name", SHAPES)
def test_made_up_inputs_suit_the_model(name, folders):
    source = load_source(folders / name, batch=3)
    assert {key: tensor.shape for key, tensor in source.inputs.items()} == SHAPES[name]
    assert source.model(**source.inputs)[0].dtype == torch.float32


def test_a_causal_model_with_dynamic_sizes(folders, tmp_path):
    source = load_source(folders / "Llama", length=9, max_batch=3, max_length=30)
    later = [padded_tokens(*shape, vocabulary=99) for shape in ((1, 30), (3, 1), (2, 5))]
    check_model(tmp_path, source.model, source.inputs, later, source.dynamic_shapes)


def test_arrays_by_position_take_the_models_names(folders, tmp_path):
    source = load_source(folders / "Dinov2", inputs=[np.zeros((1, 3, 32, 32))])
    export(source.model, source.inputs, tmp_path / "model.pte")
    method = metadata(tmp_path / "model.pte").methods["forward"]
    assert [each.name for each in method.inputs] == ["pixel_values"]
    assert method.outputs == ["last_hidden_state", "pooler_output"]


def test_a_saved_program(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Softmax(1))
    shapes = ({2: torch.export.Dim("n", min=3, max=20)},)
    program = torch.export.export(model, (torch.randn(1, 2, 5),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    source = load_source(tmp_path / "model.pt2")
    export(source.model, source.inputs, tmp_path / "model.pte")
    assert_runs_like(model, tmp_path / "model.pte", [(torch.randn(1, 2, n),) for n in (20, 3)])


MISTAKES = [
    ("absent.pt2", {}, FileError, "no such file"),
    ("junk.pt2", {}, FormatError, "not a program"),
    ("junk.pt2", {"length": 4}, InputError, "already traced"),
    ("Llama/config.json", {}, InputError, r"give a \.pt2 file"),
    (".", {}, FileError, "cannot load the model"),
    ("junk.pt2", {"revision": "main"}, InputError, "only a model on the hub has revisions"),
    ("Llama", {"revision": "main"}, InputError, "only a model on the hub has revisions"),
    ("Llama", {"trust_code": True}, InputError, "own code is never run"),
    ("Llama", {"batch": 0}, InputError, "at least 1"),
    ("Llama", {"length": 41}, InputError, "40 positions"),
    ("Llama", {"length": 9, "max_length": 8}, InputError, "past its bound"),
    ("Llama", {"inputs": {"ids": np.zeros(1)}}, InputError, "no input 'ids'"),
    ("Dinov2", {"length": 4}, InputError, "not a sequence"),
    ("Dinov2", {"max_length": 4}, InputError, "is a sequence"),
]


@pytest.mark.parametrize(("name", "options", "kind", "message"), MISTAKES)
def test_mistakes(name, options, kind, message, folders):
    (folders / "junk.pt2").write_bytes(b"junk")
    with pytest.raises(kind, match=message):
        load_source(folders / name, **options)


def without(folder, word, tmp_path):
    path = shutil.copytree(folder, tmp_path / "hf") / "model.safetensors"
    weights = load_file(path)
    assert any(word in name for name in weights)
    save_file({name: t for name, t in weights.items() if word not in name}, path)
    return path.parent


@pytest.mark.parametrize("name", ["Dinov2", "Llama", "Whisper"])
def test_weights_that_a_checkpoint_lacks_are_refused(name, folders, tmp_path, vkpte):
    result = vkpte(
        "export", without(folders / name, "norm.weight", tmp_path), "-o", tmp_path / "m.pte"
    )
    assert result.status == 1
    assert "the checkpoint lacks" in result.err and "norm.weight'" in result.err


def test_a_head_without_weights_is_refused(tmp_path):
    folder = configure(
        save(tmp_path, bert("Model")), architectures=["BertForSequenceClassification"]
    )
    with pytest.raises(FileError, match=r"lacks 2 weights .* 'classifier.bias'"):
        load_source(folder)


def test_weights_that_no_answer_needs_may_be_absent(folders, tmp_path):
    assert load_source(without(folders / "Dinov2", "mask_token", tmp_path)).inputs
    source = load_source(without(save(tmp_path / "bert", bert("Model")), "pooler", tmp_path / "b"))
    assert list(source.model(**source.inputs)) == ["last_hidden_state"]
    assert "no pooler_output" in source.notes[0]


@pytest.mark.parametrize("options", [[], ["--no-cache"]])
def test_quantised_codes_are_not_taken_for_weights(options, folders, tmp_path, vkpte):
    path = shutil.copytree(folders / "Llama", tmp_path / "hf") / "model.safetensors"
    scale = "model.layers.0.mlp.up_proj.weight_scale"
    save_file(load_file(path) | {scale: torch.ones(1)}, path)
    command = "export", path.parent, "-o", tmp_path / "m.pte", *options
    assert f"scales such as {scale!r}" in vkpte(*command).err
    configure(path.parent, quantization_config={"quant_method": "unheard_of"})
    assert "quant_method 'unheard_of'" in vkpte(*command).err
    assert not (tmp_path / "m.pte").exists()
