"""Small files that ask for more than any machine has. Each is refused under a cap."""

import dataclasses
import struct
import subprocess
import sys

import pytest
import torch
from torch import nn

import vulkan_backend
from serialization import limits, pte
from serialization.io.flatbuffer import Reader
from serialization.model import Model
from serialization.pte.reader import open_program
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from serialization.vk.delegate_blob import write_delegate
from serialization.vk.graph import OperatorCall, ValueList, VkDataType, VkTensor
from tests.harness import Function

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's resource limits")

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
import numpy, runtime_shim, serialization
try:
    with runtime_shim.load(sys.argv[1], verify=False) as program:
        inputs = program.methods["forward"].inputs
        program.run(*(numpy.zeros(spec.shape, spec.dtype) for spec in inputs))
except serialization.VkpteError as error:
    print(error)
"""


def refusal(path):
    done = subprocess.run([sys.executable, "-c", CAPPED, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def exported(tmp_path, function, *inputs):
    vulkan_backend.export(Function(function), inputs or (torch.ones(1),), tmp_path / "m.pte")
    return tmp_path / "m.pte"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "m.pte"
    vulkan_backend.export(nn.ReLU(), (torch.ones(1),), path)
    return path.read_bytes()


def with_blob(model, blob, folder):
    """The model's file with this in place of its one delegate."""
    (delegate,) = model.program.methods["forward"].delegates
    with open(folder / "m.pte", "wb") as file:
        rewrite_pte(file, model.program, [], {delegate.segment: Entry.of("", blob)})
    return folder / "m.pte"


def tensor(*dims):
    return VkTensor(VkDataType.FLOAT32, dims)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([tensor(*[1] * 17)], "rank 17; the limit is 16"),
        ([tensor(2**20, 2**20)], f"limit of {2**40} bytes"),
        ([tensor(0, 2**31, 2**31)], f"limit of {2**40} bytes"),
        ([ValueList((2,))], "holds itself"),
        ([ValueList((n + 1,) * 200) for n in range(4)], "lists hold more than"),
    ],
)
def test_values_past_a_limit(small, tmp_path, values, message):
    model = Model(small)
    (source,) = model.graphs.values()
    graph = dataclasses.replace(source.graph, values=[*source.graph.values[:2], *values])
    graph.chain = [OperatorCall(0, "aten.relu.default", (0, 1))]
    assert message in refusal(with_blob(model, write_delegate(graph), tmp_path))


@pytest.mark.parametrize("result", [64, tensor(2, 2, 1)])
def test_a_result_of_another_rank_than_the_method_declares(tmp_path, result):
    model = Model(exported(tmp_path, torch.relu, torch.ones(2, 2)).read_bytes())
    (source,) = model.graphs.values()
    source.graph.output_ids[:] = [len(source.graph.values)]
    source.graph.values.append(result)
    path = with_blob(model, write_delegate(source.graph), tmp_path)
    assert "expects a result of rank 2" in refusal(path)


@pytest.mark.parametrize(
    ("slot", "limit", "what"), [(1, limits.MAX_CALLS, "calls"), (2, limits.MAX_VALUES, "values")]
)
def test_a_count_past_its_limit(small, tmp_path, slot, limit, what):
    """The vector's length is raised, and the graph is padded so that it has room for that."""
    model = Model(small)
    (delegate,) = model.program.methods["forward"].delegates
    blob = bytearray(delegate.blob.read() + bytes(4 * limit))
    at = Reader(delegate.blob.slice(32, delegate.blob.size - 32), b"VK00", "").root.target(slot)
    struct.pack_into("<I", blob, 32 + at, limit + 1)
    struct.pack_into("<I", blob, 14, len(blob) - 32)
    path = with_blob(model, bytes(blob), tmp_path)
    assert f"{limit + 1} {what}; the limit is {limit}" in refusal(path)


def test_a_jump_that_never_ends(tmp_path):
    def branch(x, choice):
        return torch.cond(choice, lambda x: x + 1, lambda x: x - 1, (x,))

    path = exported(tmp_path, branch, torch.ones(1), torch.tensor(True))
    content = bytearray(path.read_bytes())
    model = Model(bytes(content))
    steps = model.program.methods["forward"].instructions
    at = next(at for at, step in enumerate(steps) if isinstance(step, pte.JumpFalse))
    (method,) = open_program(model.program.file)[0].tables(1, 1, "")
    jump = method.tables(5, 1, "")[0].tables(2, len(steps), "")[at].required(1, "")
    struct.pack_into("<i", content, jump._position + jump._fields[1], at)
    path.write_bytes(content)
    assert "limit of 1000000 instructions" in refusal(path)


def test_more_arithmetic_than_any_device_could_finish(tmp_path):
    def attend(x):
        long = x.expand(1, 2**24, 1)
        return nn.functional.scaled_dot_product_attention(long, long, long)

    assert "limit of 1,000,000 dispatches" in refusal(exported(tmp_path, attend))


def test_more_activations_than_the_device_holds(tmp_path):
    def hoard(x):
        wide = x.expand(2**28)
        return [wide * (n + 2) for n in range(400)]

    assert "the activations need" in refusal(exported(tmp_path, hoard))
