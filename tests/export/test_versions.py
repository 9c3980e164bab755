"""Other versions of torch and ExecuTorch: the warning, and export without the private shortcuts."""

import warnings

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from tests.export.checks import Model, assert_runs_like, check
from vulkan_backend import VulkanPartitioner
from vulkan_backend.compat import executorch_api, retrace, versions
from vulkan_backend.frontend import decompose


@pytest.mark.parametrize(
    ("executorch", "pytorch", "warns"),
    [
        ("1.5.1", "2.13.0+cpu", False),
        ("1.6.0", "2.15.0", False),
        ("1.7.0a0", "2.16.0", True),
        ("1.5.1", "2.14.1", True),
        ("1.60.0", "2.15.0", True),
    ],
)
def test_an_untested_pair_gets_a_warning(executorch, pytorch, warns, monkeypatch):
    monkeypatch.setattr(versions, "version", {"executorch": executorch, "torch": pytorch}.get)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        versions.warn_if_untested()
    assert [f"executorch {executorch} with" in str(each.message) for each in caught] == [
        True
    ] * warns


def test_a_name_that_is_gone_is_none():
    assert versions.shortcut("torch.export", "_gone") is None
    assert versions.shortcut("executorch.exir._gone", "name") is None


def test_these_versions_have_every_shortcut():
    assert all(getattr(executorch_api, name) for name in SHORTCUTS)
    with decompose._retracer().tracing_calls((), (), {}, None) as trace:
        assert trace and retrace.has_shortcut()


SHORTCUTS = "_FileBackedData", "_CompileSpecT", "_generate_edge_program", "_decomposition_table"


def test_export_without_any_shortcut(tmp_path, monkeypatch, request):
    for name in SHORTCUTS:
        monkeypatch.setattr(executorch_api, name, None)
    monkeypatch.setattr(retrace, "_NEEDED", ("_gone",))
    monkeypatch.setattr(decompose, "_MANY_NODES", 0)
    request.addfinalizer(decompose._retracer.cache_clear)
    decompose._retracer.cache_clear()

    def body(m, x):
        return m.total.add_(m.act(m.layer(x))).long().gcd(x.long()) + m.total

    parts = {"layer": nn.Linear(4, 4), "act": nn.Mish(), "total": torch.full((2, 4), 9.0)}
    x = torch.randn(2, 4) * 9
    report = check(tmp_path, Model(body, **parts), x, later=[(x,)], cpu=["aten.gcd.default"])
    assert report.delegated["aten.linear.default"] == 1
    traced = torch.export.export(parts["layer"], (x,))
    edge = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner()])
    assert_runs_like(parts["layer"], edge.to_executorch().buffer, [(x,)])
