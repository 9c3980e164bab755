"""A .pt2 runs no code unless it is trusted. The code in these files only makes a folder."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from serialization import InputError
from vkpte.sources import load_source

MAKE = "__import__('os').mkdir('ran')"


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.offset = torch.nn.Linear(2, 2), torch.ones(2)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.linear(x) + self.offset,))
        return {"y (mean)": torch.einsum("ab,cb->ac", y, x[: x.shape[0] // 2])}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    shapes = ({0: torch.export.Dim.DYNAMIC(min=4, max=20)},)
    program = torch.export.export(Model().eval(), (torch.ones(6, 2),), dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path_factory.mktemp("pt2") / "plain.pt2")
    return path


@pytest.fixture
def rewritten(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rewrite(change):
        with zipfile.ZipFile(plain) as old, zipfile.ZipFile("m.pt2", "w") as new:
            members = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
            change(members)
            for name, content in members.items():
                new.writestr(f"m/{name}", content)
        return "m.pt2"

    return rewrite


def pickled(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def in_inputs(members):
    x = torch.ones(6, 2)
    x.attached = Marker()
    members["data/sample_inputs/model.pt"] = pickled(((x,), {}))


def in_payload(folder, path_name):
    def change(members):
        name = f"data/{folder}/model_{folder}_config.json"
        content = json.loads(members[name])
        next(iter(content["config"].values())).update(use_pickle=True, path_name=path_name)
        members[name], members[f"data/{folder}/{path_name}"] = (
            json.dumps(content),
            pickled(Marker()),
        )

    return change


def in_graph(old, new):
    def change(members):
        text = members["models/model.json"].decode()
        assert old in text
        members["models/model.json"] = text.replace(old, new, 1)

    return change


def with_guard(members):
    content = json.loads(members["models/model.json"]) | {"guards_code": [f"{MAKE} is None"]}
    members["models/model.json"] = json.dumps(content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_inputs, "a pickle of more than tensors"),
        (in_payload("weights", "weight_0"), "a pickle of more than tensors"),
        (in_payload("constants", "opaque_obj_0"), "the pickled object 'offset'"),
        (lambda members: members.update({"data/aotinductor/model/m.so": b""}), "the member"),
        (in_graph('"expr_str": "', f'"expr_str": "{MAKE} or '), "the size expression"),
        (in_graph('"expr_str": "', '"expr_str": "Max(\'1\') + '), "the size expression"),
        (with_guard, "the guard"),
        (in_graph("torch.ops.aten.linear.default", "torch.os.mkdir"), "a call of"),
        (
            in_graph("torch.ops.aten.linear.default", "torch.ops.aten.from_file.default"),
            "a call of",
        ),
        (in_graph('"name": "x"', f'"name": "x={MAKE}"'), "the name"),
        (in_graph('"parameter_name": "', '"parameter_name": "\\"+'), "the name"),
    ],
)
def test_a_file_that_could_run_code_is_refused(change, cause, rewritten):
    with pytest.raises(InputError, match=f"could run code, since it holds {cause}.*--trust-code"):
        load_source(rewritten(change))
    assert not Path("ran").exists()


def test_an_ordinary_file_needs_no_trust(plain):
    x = torch.randn(9, 2)
    expected = torch.export.load(plain).module()(x)["y (mean)"]
    assert torch.equal(load_source(plain).model.module()(x)["y (mean)"], expected)


def test_each_command_runs_the_code_only_if_it_is_trusted(rewritten, vkpte):
    path = rewritten(in_inputs)
    np.save("x.npy", np.ones((6, 2), np.float32))
    assert vkpte("export", rewritten(lambda _: None), "-o", "m.pte", "--no-check").status == 0
    rewritten(in_inputs)
    for command in ("export", path, "-o", "new.pte"), ("compare", path, "m.pte", "-i", "x.npy"):
        assert "--trust-code" in vkpte(*command).err
        assert not Path("ran").exists()
        assert vkpte(*command, "--trust-code").status == 0
        Path("ran").rmdir()
