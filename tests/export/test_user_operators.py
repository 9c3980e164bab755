"""Users' own operators: decomposed, as shaders, and as numpy functions."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import runtime_shim
from runtime_shim import ShaderWork, register_function, register_shader
from runtime_shim.compiler.operators import OPERATORS
from runtime_shim.compiler.shaders.user_shaders import compile_shader
from runtime_shim.host import functions
from serialization import ExportError, FormatError, InputError, UnsupportedError
from tests import harness
from tests.comparing import assert_matches
from tests.export.checks import Model, check
from vulkan_backend import export, register_operator

EXAMPLES = Path(__file__).parents[2] / "examples" / "operators"
X = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
SPLIT = """#version 450
#define ARGUMENTS int count; float edge;
#include "operator.glsl"
INPUT(0, x)
OUTPUT(1, rest)
OUTPUT(2, above)
void main() {
    int i = THREAD_INDEX;
    if (i >= count) return;
    rest_store(i, x_float(i) - edge);
    above_store(i, int(x_float(i) > edge));
}
"""


def split_operator(name):
    @torch.library.custom_op(f"mine::{name}", mutates_args=())
    def split(x: Tensor, *, edge: float = 0.25) -> tuple[Tensor, Tensor]:
        return (x - edge).contiguous(), (x > edge).contiguous()

    split.register_fake(lambda x, **_: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=bool)))
    return split


def splitting(split):
    return Model(lambda m, x: [*split((x * 2).t(), edge=0.5), split(x)[0] + 1])


@pytest.fixture(scope="module")
def shader(tmp_path_factory):
    path = tmp_path_factory.mktemp("shader") / "split.comp"
    path.write_text(SPLIT, "utf-8-sig")
    path.with_suffix(".shader").write_bytes(compile_shader(path))
    return path.with_suffix(".shader")


@pytest.fixture(autouse=True)
def _registrations_end_with_the_test():
    before = [(table, dict(table)) for table in (OPERATORS, functions._FUNCTIONS)]
    yield
    for table, content in before:
        table.clear()
        table.update(content)


def test_the_example(tmp_path, monkeypatch, vkpte):
    monkeypatch.chdir(tmp_path)
    assert vkpte("compile-shader", shutil.copy(EXAMPLES / "snake.comp", tmp_path)).status == 0
    runpy.run_path(str(EXAMPLES / "export_model.py"), run_name="__main__")
    saved = np.load("loudness.npz")
    np.save("x.npy", saved["sound"])
    assert "register_function" in vkpte("run", "loudness.pte", "-i", "x.npy").err
    command = "run", "loudness.pte", "-i", "x.npy", "-o", "y.npy"
    assert vkpte("--operators", EXAMPLES / "run_model.py", *command).status == 0
    np.testing.assert_allclose(np.load("y.npy"), saved["expected"], atol=1e-4)


def test_decompositions_of_own_and_of_torchs_operators(tmp_path):
    split = split_operator("decomposed")
    rules = {split: lambda x, *, edge=0.25: (x - edge, x > edge)}
    check(tmp_path, splitting(split), X, decompositions=rules)
    rules = {torch.ops.aten.silu: lambda x: x / (1 + (-x).exp())}
    rules[torch.ops.aten.linear.default] = lambda x, w, b: (x[:, None] * w).sum(-1) + b
    report = check(tmp_path, nn.Sequential(nn.Linear(5, 2), nn.SiLU()), X, decompositions=rules)
    assert not report.delegated.keys() & {"aten.silu.default", "aten.linear.default"}
    with pytest.raises(InputError, match="takes torch operators"):
        export(nn.SiLU(), X, tmp_path / "m.pte", decompositions={torch.sin: torch.cos})


def test_a_shader_with_two_results(shader, tmp_path):
    register_operator(split := split_operator("shaded"))
    register_shader("mine::shaded", shader, lambda x, edge: ShaderWork(x, x, edge=edge))
    harness.check(splitting(split), (X,), tmp_path / "m.pte")
    for work, message in [
        (lambda x, edge: 1 / 0, "its shape function failed: division by zero"),
        (lambda x, edge: x, "not a ShaderWork"),
        (lambda x, edge: ShaderWork(x, edge=edge), "gave 1 shapes"),
        (lambda x, edge: ShaderWork(x, x), r"takes \['count', 'edge'\]"),
        (lambda x, edge: ShaderWork((9, 9), x, edge=edge), "the file allows at most"),
    ]:
        register_shader("mine::shaded", shader, work)
        with harness.load(tmp_path / "m.pte") as program, pytest.raises(InputError, match=message):
            program.run(X)
    del OPERATORS["mine.shaded.default"]
    with pytest.raises(UnsupportedError, match=r"mine\.shaded.*register_shader"):
        harness.load(tmp_path / "m.pte")


def test_a_function_with_two_results(tmp_path):
    register_operator(split := split_operator("on_cpu"), on="cpu")
    path = export(splitting(split), X, tmp_path / "m.pte").path
    register_function("mine::on_cpu", lambda x, edge: (x - edge, x > edge))
    with runtime_shim.load(path) as program:
        assert_matches(program.run(X), splitting(split)(X), 1e-6)
        for function, message in [
            (lambda x, edge: x, "gave 1 results, and not 2"),
            (lambda x, edge: (x.T, x), "gave the shape"),
            (lambda x, edge: (np.negative(x, out=x), x), "read-only"),
        ]:
            register_function("mine::on_cpu", function)
            with pytest.raises(InputError, match=f"mine::on_cpu.*{message}"):
                program.run(X)


def test_export_refuses_what_the_runtime_would(tmp_path):
    split, path = split_operator("refused"), tmp_path / "m.pte"
    with pytest.raises(ExportError, match=r"refused\.default in layer '0'.*register_operator"):
        export(nn.Sequential(splitting(split)), X, path)
    register_operator(split)
    with pytest.raises(ExportError, match="registered for the GPU, but the GPU has no int16"):
        export(splitting(split), X.short(), path)
    with pytest.raises(InputError, match="one of torch's own"):
        register_operator(torch.ops.aten.lgamma.default)

    @torch.library.custom_op("mine::writes", mutates_args=["x"])
    def writes(x: Tensor) -> None:
        x += 1

    with pytest.raises(InputError, match="changes or returns one of its arguments"):
        register_operator(writes)


def test_shaders_that_are_refused(shader, tmp_path, vkpte):
    for old, new, message in [
        ("x_float(i) -", "y_float(i) -", "bad.comp:10: error: 'y_float'"),
        ("OUTPUT(2", "OUTPUT(5", "count them from 0"),
        ("operator.glsl", "other.glsl", 'must #include "operator.glsl"'),
    ]:
        (tmp_path / "bad.comp").write_text(SPLIT.replace(old, new))
        assert message in vkpte("compile-shader", tmp_path / "bad.comp").err
    assert not (tmp_path / "bad.shader").exists()
    (tmp_path / "cut.shader").write_text(shader.read_text().replace('"spirv":"A', '"spirv":"B'))
    with pytest.raises(FormatError, match="does not match its SHA256"):
        register_shader("mine::cut", tmp_path / "cut.shader", ShaderWork)
    with pytest.raises(InputError, match="one of vkpte's own"):
        register_shader("aten::relu", shader, ShaderWork)
