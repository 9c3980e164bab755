"""The CPU side of the runtime, on programs that ExecuTorch emits with no delegate."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch._higher_order_ops.map import map as map_rows

import runtime_shim
from serialization import InputError, MissingDataError, UnsupportedError
from tests.harness import Function


def emit(programs, **config):
    edge = to_edge(programs, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    return edge.to_executorch(ExecutorchBackendConfig(**config))


def emit_function(function, *args, dynamic=None):
    shapes = None if dynamic is None else {"inputs": dynamic}
    return emit(torch.export.export(Function(function), args, dynamic_shapes=shapes)).buffer


def assert_agrees(program, function, *args):
    expected = function(*args)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for got, want in zip(program.run(*args), expected, strict=True):
        assert got.dtype.name == str(want.dtype).removeprefix("torch.")
        assert got.shape == want.shape
        np.testing.assert_allclose(got.astype("f8"), want.detach().double(), rtol=1e-5, atol=1e-6)


X = torch.linspace(-2, 3, 24).reshape(4, 6)
CASES = {
    "static views share an address": lambda x: (x.sin().view(2, 12) + 1, x.view(24).cos(), x),
    "several results": lambda x: (*x.topk(2), *x.split([1, 3]), *x.max(1)),
    "lists and optional lists": lambda x: torch.cat([x, x])[:, torch.tensor([4, 0])],
    "casts and factories": lambda x: (
        x.to(torch.int32),
        torch.full_like(x, 3, dtype=torch.int64),
        torch.arange(6) + x.sum(0, dtype=torch.float64),
        x.bfloat16() * 2,
    ),
    "torch-free views": lambda x: x.t()[1:5:2, None].expand(2, 3, 4)[-1].permute(1, 0),
    "outside Core ATen": lambda x: torch.lgamma(x.abs() + 1),
    "map": lambda x: map_rows(lambda row, y: row.cos() + y, x, x[0] * 2),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_agrees_with_eager(function):
    with runtime_shim.load(emit_function(function, X)) as program:
        assert_agrees(program, function, X)
        assert_agrees(program, function, X.flip(0) * 2)


def test_cond_takes_both_branches():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: x * 3, (x,))

    with runtime_shim.load(emit_function(function, X)) as program:
        assert_agrees(program, function, X)
        assert_agrees(program, function, -X)


def test_dynamic_sizes_in_any_order():
    def function(x):
        return x.reshape(x.shape[0] * 2, 3).softmax(0) + x.shape[0]

    data = emit_function(function, X, dynamic=({0: torch.export.Dim("n", max=8)},))
    with runtime_shim.load(data) as program:
        for rows in (8, 2, 5):
            assert_agrees(program, function, torch.randn(rows, 6))
        with pytest.raises(InputError, match=r"shape \[9, 6\].*\.\.8"):
            program.run(torch.randn(9, 6))


def test_channels_last_constant_and_external_weights(tmp_path):
    model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).eval()
    x = torch.randn(1, 3, 5, 5)
    emitted = emit(torch.export.export(model, (x,)), external_constants=True)
    (tmp_path / "m.pte").write_bytes(emitted.buffer)
    with pytest.raises(MissingDataError, match="'weight' and 1 more"):
        runtime_shim.load(tmp_path / "m.pte")
    emitted.write_tensor_data_to_file(str(tmp_path))
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert_agrees(program, model, x)
    # Under a name that says nothing, the file might be another model's.
    (tmp_path / "_default_external_constant.ptd").rename(tmp_path / "other.ptd")
    with pytest.raises(MissingDataError):
        runtime_shim.load(tmp_path / "m.pte")
    with runtime_shim.load(tmp_path / "m.pte", data=tmp_path / "other.ptd") as program:
        assert_agrees(program, model, x)


class Counter(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.tensor([10.0, 20.0]))

    def forward(self, x):
        self.total.add_(x * self.step)
        return self.total * 1


@pytest.fixture(scope="module")
def counters():
    methods = {
        name: torch.export.export(Counter(step), (torch.ones(2),))
        for name, step in [("up", 1), ("down", -3)]
    }
    passes = [InitializedMutableBufferPass(["total"])]
    return emit(methods, passes=passes, emit_mutable_buffer_names=True).buffer


def test_state_starts_initialised_is_shared_by_methods_and_resets(counters):
    one = np.ones(2, np.float32)
    with runtime_shim.load(counters) as program, runtime_shim.load(counters) as other:
        first = program.run(one, method="up")[0]
        assert program.run(one, method="down")[0].tolist() == [8, 18]
        assert first.tolist() == other.run(one, method="up")[0].tolist() == [11, 21]
        program.reset()
        assert program.run(one, method="down")[0].tolist() == [7, 17]


def test_threads_take_turns(counters):
    with runtime_shim.load(counters) as program, ThreadPoolExecutor(8) as pool:
        totals = pool.map(lambda _: program.run([1, 1], method="up")[0][0], range(200))
        assert sorted(totals) == list(range(11, 211))


def test_a_mutated_input_is_written_back():
    with runtime_shim.load(emit_function(lambda x: x.add_(1) * 2, torch.zeros(3))) as program:
        x = np.ones(3, np.float32)
        assert program.run(x)[-1].tolist() == [4, 4, 4]
        assert x.tolist() == [2, 2, 2]


@pytest.fixture(scope="module")
def identity():
    """Takes float32[4, 6], int64[2] and the fixed scalar 3, and needs no torch."""
    return emit_function(lambda x, i, n: (x.t(), i.clone()), X, torch.tensor([1, 2]), 3)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


WHOLE = np.arange(24, dtype=np.float32).reshape(4, 6)
HELD = {
    "Fortran order": np.asfortranarray(WHOLE),
    "negative strides": WHOLE[::-1].copy()[::-1],
    "big-endian": WHOLE.astype(">f4"),
    "read-only": np.frombuffer(WHOLE.tobytes(), np.float32).reshape(4, 6),
    "float64": WHOLE.astype(np.float64),
    "bfloat16": WHOLE.astype(ml_dtypes.bfloat16),
    "requires grad": torch.tensor(WHOLE, requires_grad=True),
    "torch bfloat16": torch.tensor(WHOLE).bfloat16(),
    "DLPack": OnlyDlpack(WHOLE),
    "lists": WHOLE.astype(int).tolist(),
}


@pytest.mark.parametrize("held", HELD.values(), ids=HELD)
def test_inputs_as_users_hold_them(identity, held):
    with runtime_shim.load(identity) as program:
        x, i = program.run(held, input_2=np.int64(3), input_1=np.array([5, 6], np.int32))
    np.testing.assert_array_equal(x, WHOLE.T, strict=True)
    np.testing.assert_array_equal(i, np.array([5, 6], np.int64), strict=True)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((WHOLE,), {}, r"got 1 inputs; it takes 3 \(input_0: float32\[4, 6\]"),
        ((WHOLE.T, [1, 2], 3), {}, r"'input_0' has shape \[6, 4\], but must be float32\[4, 6\]"),
        ((WHOLE.astype("i8"), [1, 2], 3), {}, "dtype int64, but must be float32"),
        ((WHOLE, [1.5, 2], 3), {}, "dtype float64, but must be int64"),
        ((WHOLE.astype("f8") * 1e300, [1, 2], 3), {}, r"holds 1e\+300"),
        ((WHOLE, np.array([2**63, 1], "u8"), 3), {}, "holds 9223372036854775808"),
        (("text", [1, 2], 3), {}, "is a str"),
        ((WHOLE, [[1], 2], 3), {}, "numpy cannot read"),
        ((WHOLE, [1, 2], 4), {}, "fixed to 3 at export, but is 4"),
        ((WHOLE, [1, 2]), {"n": 3}, "no input 'n'"),
        ((WHOLE, [1, 2]), {"input_0": 3}, "both by position and by name"),
        ((), {"method": "decode"}, "no method 'decode'; it has 'forward'"),
    ],
)
def test_wrong_inputs_get_one_clear_line(identity, args, named, message):
    with runtime_shim.load(identity) as program, pytest.raises(InputError, match=message) as error:
        program.run(*args, **named)
    assert "\n" not in str(error.value)


def test_outputs_do_not_alias_inputs_and_a_closed_program_says_so(identity):
    indices = np.array([1, 2])
    with runtime_shim.load(identity) as program:
        assert not np.shares_memory(program.run(WHOLE, indices, 3)[1], indices)
    with pytest.raises(InputError, match="closed"):
        program.run(WHOLE, indices, 3)


def test_without_torch_views_run_and_other_kernels_are_named(identity, counters, tmp_path):
    (tmp_path / "views.pte").write_bytes(identity)
    (tmp_path / "kernels.pte").write_bytes(counters)
    script = """
import sys; sys.modules["torch"] = None
import numpy, runtime_shim, serialization
print(runtime_shim.load(sys.argv[1] + "/views.pte").run(numpy.ones((4, 6)), [7, 8], 3)[1])
try: runtime_shim.load(sys.argv[1] + "/kernels.pte")
except serialization.UnsupportedError as error: print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed.startswith("[7 8]")
    assert "'aten::add.out', 'aten::mul.out' on the CPU, which needs torch" in printed


@pytest.mark.parametrize(
    "name", ["aten::from_file.out", "aten::save.default", "aten::_print.default"]
)
def test_only_tensor_operators_can_be_named(name):
    from runtime_shim.host.cpu_torch import TorchKernel

    with pytest.raises(UnsupportedError, match="not a tensor operator"):
        TorchKernel(name)


def test_other_namespaces_are_refused_at_load(counters):
    with pytest.raises(UnsupportedError, match="'prim::add"):
        runtime_shim.load(bytes(counters).replace(b"aten::add", b"prim::add"))


def test_a_kernel_that_rejects_its_data_names_itself():
    data = emit_function(lambda x, i: x.index_select(0, i), X, torch.tensor([0]))
    with runtime_shim.load(data) as program, pytest.raises(InputError, match="index_select"):
        program.run(X, [9])
