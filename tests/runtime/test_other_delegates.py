"""Files that mix our delegates with XNNPACK's, which ExecuTorch's wheel runs."""

import importlib.util

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.external_constants_pass import (
    delegate_external_constants_pass_unlifted,
)
from torch import nn
from torch.export import Dim

import runtime_shim
from runtime_shim.debugging import profile
from serialization import FormatError, IntegrityError, MissingDataError, UnsupportedError, pte
from serialization.model import Model as ModelFile
from tests.comparing import assert_within
from tests.export.checks import Model, open_pte
from vkpte.cli import run_app
from vulkan_backend import VulkanPartitioner

aten, rn = torch.ops.aten, torch.randn


def lower(model, inputs, blocked, dynamic=None, **config):
    """XNNPACK takes what Vulkan is told to leave."""
    traced = torch.export.export(model, inputs, dynamic_shapes=dynamic)
    partitioners = [VulkanPartitioner(operator_blocklist=blocked), XnnpackPartitioner()]
    edge = to_edge_transform_and_lower(traced, partitioner=partitioners)
    return edge.to_executorch(ExecutorchBackendConfig(**config))


def backends(content):
    method = open_pte(content).methods["forward"]
    calls = (step for step in method.instructions if isinstance(step, pte.DelegateCall))
    return [method.delegates[step.delegate].backend.removesuffix("Backend") for step in calls]


@pytest.fixture(scope="module")
def sandwich():
    torch.manual_seed(0)
    layers = nn.Linear(8, 8), nn.Conv2d(3, 4, 3), nn.Linear(6, 5)
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), rn(2, 3, 8, 8)
    dynamic = ({0: Dim("batch", max=4)},)
    content = bytes(lower(model, (x,), [aten.convolution.default], dynamic).buffer)
    assert backends(content) == ["Vulkan", "Xnnpack", "Vulkan"]
    return model, x, content


def test_vulkan_xnnpack_vulkan_gives_eagers_answer(sandwich):
    model, x, content = sandwich
    with runtime_shim.load(content) as program:
        for batch in (2, 4, 1):
            x = rn(batch, 3, 8, 8)
            assert_within(program.run(x), model(x))
            program.reset()
        calls = profile(program, [x], runs=1).calls
    assert [call.operator for call in calls][1::2] == ["XnnpackBackend"]
    assert runtime_shim.Runtime.get().backend_registry.is_available("XnnpackBackend")


def test_views_and_several_results_at_the_boundary():
    def body(m, x):
        flat = x.cumsum(1).view(4, 6)
        first, second = m.a(flat), m.b(flat)
        return (first + second).cumsum(0), second.cumsum(1), x.cumsum(0)

    model, x = Model(body, a=nn.Linear(6, 6), b=nn.Linear(6, 6)), rn(2, 12)
    blocked = [aten.linear.default, aten.view.default, aten.view_copy.default, aten.add.Tensor]
    content = lower(model, (x,), blocked).buffer
    assert "Xnnpack" in backends(content)
    with runtime_shim.load(content) as program:
        for x in rn(2, 2, 12):
            assert_within(program.run(x), model(x))


def test_weights_in_a_ptd_are_found_or_asked_for(tmp_path):
    model, x = Model(lambda m, x: m.a(x), a=nn.Linear(8, 8)), rn(2, 8)
    tagged = torch.export.export(model, (x,)).module()
    delegate_external_constants_pass_unlifted(tagged, lambda _: "m")
    lowered = lower(tagged, (x,), [aten.linear.default])
    (tmp_path / "m.pte").write_bytes(lowered.buffer)
    with pytest.raises(MissingDataError):
        runtime_shim.load(tmp_path / "m.pte")
    lowered.write_tensor_data_to_file(tmp_path)
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert_within(program.run(x), model(x))


def test_the_commands_take_such_a_file(sandwich, tmp_path, monkeypatch):
    model, x, content = sandwich
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.pte").write_bytes(content)
    for line in (
        "weights split m.pte -o split.pte",
        "weights embed split.pte -o whole.pte",
        "profile whole.pte --html page.html",
    ):
        with pytest.raises(SystemExit) as stop:
            run_app(line.split())
        assert not stop.value.code
    assert "XnnpackBackend" in (tmp_path / "page.html").read_text()
    with runtime_shim.load((tmp_path / "whole.pte").read_bytes()) as program:
        assert_within(program.run(x), model(x))


def test_damage_is_named(sandwich):
    model, x, content = sandwich
    weight = model[1].weight.permute(0, 2, 3, 1).contiguous().numpy().tobytes()
    with (
        runtime_shim.load(content.replace(weight, bytes(len(weight)))) as program,
        pytest.raises(IntegrityError, match="SHA256"),
    ):
        program.run(x)
    with (
        runtime_shim.load(content.replace(b"XN01", b"XN99")) as program,
        pytest.raises(FormatError, match="XnnpackBackend: ExecuTorch cannot load"),
    ):
        program.prepack()
    with pytest.raises(UnsupportedError, match="'UnknownBackend', which neither"):
        runtime_shim.load(content.replace(b"XnnpackBackend", b"UnknownBackend"))


def test_without_the_wheel_load_and_inspect_say_what_is_needed(
    sandwich, tmp_path, monkeypatch, capsys
):
    (path := tmp_path / "m.pte").write_bytes(sandwich[2])
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "executorch" else find(n)
    )
    with pytest.raises(UnsupportedError, match=r"'XnnpackBackend'.*pip install executorch"):
        runtime_shim.load(path)
    with pytest.raises(SystemExit) as stop:
        run_app(["inspect", str(path)])
    assert not stop.value.code
    assert "pip install executorch" in " ".join(capsys.readouterr().out.split())
    with ModelFile(path) as model:
        assert model.foreign_backends() == ["XnnpackBackend"]
