"""Inputs that a caller may omit."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import runtime_shim
from runtime_shim.inputs import signature_of
from serialization import ExportError, InputError
from serialization.extras.metadata import InputAxis, InputDefault
from serialization.model import Model
from vulkan_backend import export, optional

BATCH, WIDTH = Dim("batch", max=4), Dim("width", max=9)
SHAPES = {"x": {0: BATCH, 2: WIDTH}, "mask": {0: BATCH, 1: WIDTH}, "shift": {}}


class Masked(torch.nn.Module):
    def forward(self, x, mask, shift):
        return x * mask[:, None] + shift[:, None]


def examples(**changes):
    mask, shift = optional(torch.zeros(2, 5).long(), 1), optional(torch.zeros(3), 0.5)
    return {"x": torch.randn(2, 3, 5), "mask": mask, "shift": shift} | changes


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("optional") / "m.pte"
    return export(Masked(), examples(), path, dynamic_shapes=SHAPES).path


@pytest.mark.parametrize("shape", [(1, 3, 9), (4, 3, 2)])
def test_an_omitted_input_takes_its_default_at_the_calls_sizes(shape, path):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    mask, shift = np.full(shape[::2], 2), np.full(3, -1, np.float32)
    with runtime_shim.load(path) as program:
        for outputs, expected in [
            (program.run(x), x + 0.5),
            (program.run(x=x.tolist()), x + 0.5),
            (program.run(x, mask), 2 * x + 0.5),
            (program.run(x, shift=shift), x - 1),
            (program.run(x, None, shift), x - 1),
            (program.run(shift=shift, mask=mask, x=x), 2 * x - 1),
            (program.run(program.run_on_device(x)[0]), x + 0.5 + 0.5),
        ]:
            np.testing.assert_array_equal(outputs[0], expected)
    method = runtime_shim.Runtime.get().load_program(path).load_method("forward")
    np.testing.assert_array_equal(method.execute([x])[0], x + 0.5)


def test_a_wrong_call_names_the_required_input(path):
    with runtime_shim.load(path) as program:
        with pytest.raises(InputError, match=r"takes 1 to 3 \(x: .*, optional mask: int64"):
            program.run(mask=np.ones((2, 5), int))
        for wrong in (np.ones(3, np.float32), "text", [[1], [2, 3]]):
            with pytest.raises(InputError, match="input 'x'"):
                program.run(wrong)


def test_the_commands_fill_it_too(path, tmp_path, vkpte):
    x, traced = tmp_path / "x.npy", tmp_path / "m.pt2"
    np.save(x, np.ones((1, 3, 7), np.float32))
    assert "int64[0..4, 0..9] (optional, default 1)" in vkpte("inspect", path).out
    assert vkpte("run", path, "-i", x, "-o", tmp_path / "y.npy").status == 0
    assert (np.load(tmp_path / "y.npy") == 1.5).all()
    assert vkpte("profile", path, "-i", f"x={x}", "--runs", 1).status == 0
    torch.export.save(torch.export.export(Masked(), (), examples(), dynamic_shapes=SHAPES), traced)
    assert vkpte("compare", traced, path, "-i", x).status == 0
    assert vkpte("export", traced, "-o", tmp_path / "again.pte").status == 0
    assert "(optional, default 0.5)" in vkpte("inspect", tmp_path / "again.pte").out


def test_like_gives_the_sizes_that_tracing_does_not_relate(tmp_path):
    class Count(torch.nn.Module):
        def forward(self, x, mask):
            return x / mask.sum()

    shapes = {name: {0: Dim.DYNAMIC(max=8)} for name in ("x", "mask")}
    inputs = {"x": torch.ones(3), "mask": optional(torch.ones(3), 1)}
    with pytest.raises(ExportError, match="axis 0 of the optional input 'mask'"):
        export(Count(), inputs, tmp_path / "m.pte", dynamic_shapes=shapes)
    inputs["mask"] = optional(torch.ones(3), 1, like="x")
    export(Count(), inputs, tmp_path / "m.pte", dynamic_shapes=shapes)
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert program.run(np.ones(8, np.float32))[0].tolist() == [0.125] * 8


def test_marks_follow_their_inputs_in_any_order_of_keywords(tmp_path):
    inputs = {name: examples()[name] for name in ("x", "shift", "mask")}
    with runtime_shim.load(export(Masked(), inputs, tmp_path / "m.pte").path) as program:
        fills = {s.name: s.default and s.default.fill for s in program.signature().inputs}
    assert fills == {"x": None, "shift": 0.5, "mask": 1}


def test_mistakes_at_export(tmp_path):
    with pytest.raises(InputError, match="'shift' follows the optional input 'mask'"):
        export(Masked(), examples(shift=torch.zeros(3)), tmp_path / "m.pte")
    with pytest.raises(InputError, match="like 'y'"):
        export(Masked(), examples(shift=optional(torch.ones(3), 0, like="y")), tmp_path / "m.pte")
    for dtype, fill in [(torch.long, 0.5), (torch.half, 1e9), (torch.float, float("nan"))]:
        with pytest.raises(InputError, match="can hold"):
            optional(torch.zeros(1, dtype=dtype), fill)


def test_the_stock_target_says_that_cpp_fills_nothing(tmp_path):
    report = export(Masked(), examples(), tmp_path / "m.pte", target="stock")
    assert "C++ callers must pass 'mask' to forward" in str(report)


@pytest.mark.parametrize(
    "sizes", [[None], [None, None], [InputAxis("y", 0)] * 2, [InputAxis("x", 3)] * 2]
)
def test_a_default_that_disagrees_with_the_program_leaves_the_input_required(sizes, path):
    with Model(path) as model:
        info = model.metadata.methods["forward"]
        info.inputs[1].default = InputDefault(1.0, sizes)
        assert signature_of(model.program.methods["forward"], info).inputs[1].default is None


@pytest.mark.slow
def test_the_memory_benchmark_fills_it_too(path, tmp_path, vkpte):
    np.save(tmp_path / "x.npy", np.ones((1, 3, 7), np.float32))
    assert vkpte("bench", "memory", path, "-i", tmp_path / "x.npy", "--no-c-player").status == 0
