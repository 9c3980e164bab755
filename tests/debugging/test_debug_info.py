"""Debug handles, and the object that carries them in the file."""

import os
from unittest import mock

import pytest
import torch
from executorch import exir
from executorch.devtools import parse_etrecord
from torch import nn

import runtime_shim
from serialization import FormatError
from serialization.debug_info import DEBUG_KEY, DebugInfo, debug_keys, read_debug
from serialization.model import Model
from vulkan_backend import VulkanPartitioner, export


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Dropout()
        self.head = nn.Linear(4, 2)
        self.eval()

    def forward(self, x):
        return self.drop(self.head(self.drop(self.norm(self.conv(x)))).softmax(-1))


X = torch.randn(1, 2, 4, 4)


def modules_by_call(source):
    with Model(source) as model:
        debug = read_debug(model, model.program.methods["forward"])
    return [
        [debug.operations[handle].module for handle in handles]
        for delegate in debug.delegates.values()
        for handles in delegate.handles
    ]


def lower(model, **options):
    partitioners = [VulkanPartitioner(**options)]
    program = torch.export.export(model, (X,))
    return exir.to_edge_transform_and_lower(
        program, partitioner=partitioners, generate_etrecord=True
    ).to_executorch()


CALLS = [["conv", "norm"], ["head", "drop"], ["", "drop"]]


def test_the_file_maps_calls_to_modules_and_source_lines(tmp_path):
    model, path = Net(), tmp_path / "m.pte"
    export(model, (X,), path)
    assert modules_by_call(path) == CALLS
    with Model(path) as opened:
        content = opened.data[DEBUG_KEY].read()
    assert len(content) < 600
    (method,) = DebugInfo.from_bytes(content).methods
    line = Net.forward.__code__.co_firstlineno + 1
    assert {op.source for op in method.operations} == {f"test_debug_info.py:{line}"}
    assert method.operations[0].operator == "aten.conv2d.default"
    assert os.sep not in repr(method)

    export(model, (X,), tmp_path / "again.pte")
    assert (tmp_path / "again.pte").read_bytes() == path.read_bytes()
    with mock.patch.object(DebugInfo, "from_bytes") as parse, runtime_shim.load(path) as program:
        program.run(X)
        assert not program.objects
    parse.assert_not_called()


def test_etrecord_has_the_real_handles(tmp_path):
    lowered = lower(Net())
    assert modules_by_call(bytes(lowered.buffer)) == CALLS
    lowered.get_etrecord().save(str(tmp_path / "etrecord.bin"))
    record = parse_etrecord(str(tmp_path / "etrecord.bin"))
    (delegate,) = record._delegate_map["forward"].values()
    nodes = record.edge_dialect_program.graph.nodes
    modules = {
        node.meta["debug_handle"]: list(node.meta["nn_module_stack"].values())[-1][0]
        for node in nodes
        if node.op == "call_function"
    }
    found = [{modules[h] for h in handles} for handles in delegate["delegate_map"].values()]
    assert found == list(map(set, CALLS))


def test_an_option_strips_it(tmp_path):
    export(Net(), (X,), tmp_path / "m.pte", debug_info=False)
    for source in tmp_path / "m.pte", bytes(lower(Net(), debug_info=False).buffer):
        with Model(source) as model:
            assert not debug_keys(model)


@pytest.mark.parametrize("content", [b"vkptedbg", b"vkptedbg123", DebugInfo().to_bytes()[:-9]])
def test_a_damaged_object_is_an_error(content):
    with pytest.raises(FormatError, match="damaged debug information"):
        DebugInfo.from_bytes(content)
