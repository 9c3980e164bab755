"""The files that export() writes: .ptd, shards, objects, metadata, and failures."""

import copy
import io
import logging
import os
import sys
from collections import namedtuple
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization.errors import ExportError, FileError, InputError, IntegrityError
from serialization.extras.metadata import InputInfo
from serialization.io.byte_range import ByteRange
from serialization.pte.ptd import read_ptd
from tests.export.checks import Model, assert_runs_like, check, metadata, weight_blobs
from vulkan_backend import export, exporter

rn = torch.randn


def mlp(layers=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_one_ptd_holds_delegate_blobs_and_cpu_tensors(tmp_path):
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    def body(m, x):
        return m.net(x) + torch.lgamma(m.row) + torch.lgamma(m.grid).flatten()

    row = torch.rand(32) + 1
    model, path = Model(body, net=mlp(1), row=row, grid=row.view(4, 8)), tmp_path / "w.ptd"
    report = check(tmp_path, model, rn(2, 32), weights=path, cpu=["aten.lgamma.default"])
    assert (report.data_files, weight_blobs(report.path)) == ((path,), {})
    assert row.numpy().tobytes() not in report.path.read_bytes()
    payload = FlatTensorSerializer().deserialize(Cord(path.read_bytes()))
    layouts = [entry.tensor_layout for entry in payload.named_data.values()]
    assert [layout and list(layout.sizes) for layout in layouts] == [None, None, [32], [4, 8]]


def test_shards_are_bounded(tmp_path):
    report = check(tmp_path, mlp(5), rn(2, 32), weights=tmp_path / "w.ptd", shard_bytes=12000)
    assert [path.name for path in report.data_files] == [
        f"w-0000{n}-of-00003.ptd" for n in (1, 2, 3)
    ]
    assert all(path.stat().st_size <= 12000 for path in report.data_files)
    assert sum(len(read_ptd(ByteRange.open(p)).named_data) for p in report.data_files) == 10


def test_the_same_model_gives_the_same_bytes(tmp_path):
    def body(m, x):
        return torch.lgamma(m.norm(m.conv(x)).add(m.seen.add_(1))).sum(1)

    model = Model(body, conv=nn.Conv1d(2, 3, 1), norm=nn.BatchNorm1d(3), seen=rn(1))
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        options = {"weights": folder / "w.ptd", "objects": {"note": b"hello"}}
        export(copy.deepcopy(model), (rn(2, 2, 4),), folder / "model.pte", **options)
    assert listing(tmp_path / "a") == listing(tmp_path / "b")


def test_a_weight_that_changes_midway_fails_and_spoils_nothing(tmp_path, monkeypatch):
    arguments = {"path": tmp_path / "model.pte", "weights": tmp_path / "w.ptd"}
    export(mlp(), (rn(2, 32),), **arguments)
    before, model, write = listing(tmp_path), mlp(), exporter.write_files

    def train_then_write(*args):
        model[1].weight.data += 1
        write(*args)

    monkeypatch.setattr(exporter, "write_files", train_then_write)
    with pytest.raises(IntegrityError, match=r"'1\.weight' changed"):
        export(model, (rn(2, 32),), **arguments)
    assert listing(tmp_path) == before


@pytest.mark.parametrize("has_links", [True, False])
def test_an_export_stopped_between_its_two_files_leaves_the_old_model_usable(
    has_links, tmp_path, monkeypatch
):
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    arguments = {"path": tmp_path / "model.pte", "weights": tmp_path / "w.ptd"}
    old, new, inputs, replace = mlp(), mlp(), (rn(2, 32),), os.replace
    export(old, inputs, **arguments)

    def stop_at_the_pte(source, target):
        if target == arguments["path"]:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stop_at_the_pte)
        export(new, inputs, **arguments)
    assert_runs_like(old, arguments["path"], [inputs])
    export(new, inputs, **arguments)
    assert listing(tmp_path).keys() == {"model.pte", "w.ptd"}
    assert_runs_like(new, arguments["path"], [inputs])


def test_objects_are_stored_at_the_top_level(tmp_path):
    objects = {"tokenizer": b'{"vocab": []}', "empty": b"", "again": b'{"vocab": []}'}
    report = check(tmp_path, mlp(1), rn(2, 32), objects=objects, weights=tmp_path / "w.ptd")
    assert report.path.read_bytes().count(objects["tokenizer"]) == 1
    with runtime_shim.load(report.path) as program:
        assert dict(program.objects) == objects


@pytest.fixture(scope="module")
def counter():
    """An object of a custom class that torch ships for its own tests. It holds 3 and 4."""
    if not (library := Path(torch.__file__).parent / "lib" / "libtorchbind_test.so").exists():
        pytest.skip("this torch's wheel has no library of custom classes for tests")
    torch.ops.load_library(library)
    return torch.classes._TorchScriptTesting._Foo(3, 4)


def test_a_custom_class_object_keeps_its_own_serialisation(counter, tmp_path):
    export(mlp(1), (rn(2, 32),), tmp_path / "model.pte", objects={"counter": counter})
    assert metadata(tmp_path / "model.pte").objects["counter"].kind == "torch"
    with runtime_shim.load(tmp_path / "model.pte") as program:
        restored = torch.load(io.BytesIO(program.objects["counter"]), weights_only=False)
    assert restored.info() == 12


def test_a_call_to_a_custom_class_is_refused_by_node(counter, tmp_path):
    model = nn.Sequential(Model(lambda m, x: m.counter.add_tensor(x), counter=counter))
    with pytest.raises(ExportError, match=r"uses the custom-class object '0\.counter'"):
        export(model, (rn(4),), tmp_path / "model.pte")

    @torch._library.register_fake_class("_TorchScriptTesting::_Foo")
    class Traceable:
        @classmethod
        def __obj_unflatten__(cls, fields):
            return cls()

        def add_tensor(self, x):
            return x + 1

    with pytest.raises(ExportError, match=r"node 'call_torchbind' in layer '0'.* '0\.counter'"):
        export(model, (rn(4),), tmp_path / "model.pte")


Pair = namedtuple("Pair", "low high")


class Named(nn.Module):
    def forward(self, x, scale=None, extra=None):
        y = x * scale + extra["shift"]
        return {"pair": Pair(y.amin(), y.amax()), "top": y.max(0), "rest": [y]}


def test_inputs_and_outputs_are_named(tmp_path):
    inputs = {"scale": rn(3), "x": rn(4, 3), "extra": {"shift": rn(1)}}
    shapes = {"scale": None, "x": {0: Dim("n", min=3, max=9)}, "extra": {"shift": None}}
    export(Named(), inputs, tmp_path / "model.pte", dynamic_shapes=shapes)
    method = metadata(tmp_path / "model.pte").methods["forward"]
    assert method.inputs == [
        InputInfo("scale", [3], [3]),
        InputInfo("x", [3, 3], [9, 3]),
        InputInfo("extra_shift", [1], [1]),
    ]
    assert method.outputs == ["pair_low", "pair_high", "top_values", "top_indices", "rest_0"]


def test_plain_values_in_and_out(tmp_path):
    check(tmp_path, Model(lambda m, x, n, unused: (x * n, None, 7, x, x)), rn(3), 2, rn(2))


@pytest.mark.parametrize(
    "share", [lambda x: (x, x), lambda x: (x[:, None], x), lambda x: (x, x[None]), torch.unbind]
)
def test_examples_that_share_memory_are_still_two_inputs(share, tmp_path):
    inputs = share(rn(2, 2))
    later = [tuple(rn(x.shape) for x in inputs)]
    check(tmp_path, Model(lambda m, a, b: a - 2 * b), *inputs, later=later)


def test_an_exported_program_is_left_as_it_was(tmp_path):
    model = Model(lambda m, x: torch.lgamma(m.net(x)) + m.c, net=mlp(1), c=rn(32, 2).t())
    for program in (
        original := torch.export.export(model, (rn(2, 32),)),
        original.run_decompositions(),
        torch.export.export(mlp(), (rn(2, 32),)),
    ):

        def snapshot(program=program):
            metas = [dict.fromkeys(node.meta) for node in program.graph.nodes]
            return str(program), metas, {name: id(t) for name, t in program.state_dict.items()}

        before = snapshot()
        export(program, None, tmp_path / "model.pte")
        assert snapshot() == before


def test_export_is_quiet(tmp_path, capfd, recwarn):
    handlers = list(logging.getLogger().handlers)
    model = Model(lambda m, x: m.n.add_(1) * torch.lgamma(x), n=torch.ones(1, dtype=torch.int16))
    export(model, (rn(3),), tmp_path / "model.pte")
    assert (*capfd.readouterr(), len(recwarn)) == ("", "", 0)
    assert (logging.getLogger().handlers, logging.root.manager.disable) == (handlers, 0)


MISTAKES = [
    ({"model": len}, InputError, "give an nn.Module"),
    ({"model": {}}, InputError, "one or more method names"),
    ({"model": {"a": nn.ReLU()}}, InputError, r"keyed by the method names \['a'\]"),
    ({"model": nn.Linear(32, 2, device="meta")}, InputError, "'weight' is on the meta device"),
    ({"example_inputs": None}, InputError, "give a tuple"),
    ({"example_inputs": (rn(2, 5),)}, ExportError, "cannot trace 'forward'"),
    ({"model": Model(lambda m, x: x if x.sum() > 0 else -x)}, ExportError, "tensor's values"),
    ({"path": "absent/model.pte"}, FileError, "absent does not exist"),
    ({"path": "."}, FileError, "is a folder"),
    ({"weights": "model.pte"}, InputError, "their own file"),
    ({"weights": "w.bin"}, InputError, r"end in \.ptd"),
    ({"shard_bytes": 9}, InputError, "needs weights="),
    ({"weights": "w.ptd", "shard_bytes": 0}, InputError, "positive"),
    ({"precision": "int8"}, InputError, "use 'fp32' or 'fp16'"),
    ({"objects": {"config": {}}}, InputError, "'config' is a dict"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_mistakes_get_one_line_and_write_nothing(mistake, kind, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"model": mlp(1), "example_inputs": (rn(2, 32),), "path": "model.pte"}
    with pytest.raises(kind, match=message) as caught:
        export(**arguments | mistake)
    assert "\n" not in str(caught.value)
    assert not listing(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_disk_leaves_the_old_pair_and_no_other_file(tmp_path):
    import resource

    path, weights, x = tmp_path / "m.pte", tmp_path / "m.ptd", (torch.ones(1, 64),)
    export(torch.nn.Linear(64, 2), x, path, weights=weights)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(FileError, match=r"m\.ptd: cannot write"):
            export(torch.nn.Linear(64, 2**15), x, path, weights=weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
