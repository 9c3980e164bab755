"""Which files let a GPU round activations, and that export's figures are what such a GPU gives."""

import numpy as np
import pytest
import torch
from torch import nn

from runtime_shim.debugging.captures import capture
from serialization.model import Model
from tests import harness
from tests.export.test_pt2e import converted, vulkan
from vkpte.debugging import compare
from vkpte.debugging.metrics import measure
from vkpte.debugging.stored_weights import dequantised
from vulkan_backend import export
from vulkan_backend.options import Options

PHONE = "profile=mali"


@pytest.fixture
def x():
    """With an outlier in each group, beside which the rest lose their digits."""
    torch.manual_seed(0)
    return torch.randn(24, 64) * torch.tensor([30.0] + [1.0] * 31).repeat(2)


def rounds(model, x, path, **options):
    with Model(export(model, (x,), path, **options).path) as file:
        return file.metadata.int8_activations


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quantize": "int4"}, True),
        ({"quantize": "int8"}, True),
        ({"bits": 5}, True),
        ({"quantize": "int4", "exact": True}, False),
        ({"quantize": "int4", "target": "stock"}, False),
        ({}, False),
    ],
)
def test_only_newly_quantised_files_allow_it(options, expected, x, tmp_path):
    assert rounds(nn.Linear(64, 32), x, tmp_path / "m.pte", **options) is expected


def test_a_pt2e_model_keeps_its_own_rounding(x, tmp_path):
    model = nn.Sequential(converted(nn.Linear(64, 32), (x,), vulkan()), nn.Linear(32, 32))
    assert not rounds(model, x, tmp_path / "m.pte", quantize="int8")


@pytest.mark.parametrize(
    ("kind", "group", "rows", "depth", "changes"),
    [
        ("int4", None, 24, 64, True),
        ("int8", None, 2, 64, True),
        ("int4", None, 1, 64, False),
        ("int4", 16, 24, 64, False),
        ("int8", None, 24, 48, False),
    ],
)
def test_a_phone_agrees_with_the_emulation(kind, group, rows, depth, changes, x, tmp_path):
    model, x = nn.Linear(depth, 32), x[:rows, :depth].contiguous()
    path = export(model, (x,), tmp_path / "m.pte", quantize=kind, group_size=group).path
    taken = Options(quantize=kind, group_size=group).quantiser.layer_input(x)
    assert torch.equal(taken, x) is not changes
    with harness.load(path, PHONE) as program, torch.no_grad():
        expected = dequantised(model, kind, group or 32)(taken).numpy()
        assert measure(program.run(x)[0], expected).relative < 1e-5


def test_calibration_reports_what_a_phone_gives(x, tmp_path):
    model = nn.Linear(64, 32)
    report = export(model, (x,), tmp_path / "m.pte", quantize="int8", calibration=[(x,)])
    with harness.load(report.path, PHONE) as program, torch.no_grad():
        error = measure(program.run(x)[0], model(x).numpy())
    assert report.cost.snr_db == pytest.approx(error.snr_db, abs=0.01)


@pytest.mark.parametrize("force", ["", PHONE])
def test_the_check_is_tight_and_reports_what_a_phone_gives(force, x, tmp_path, vkpte, monkeypatch):
    model, source, path = nn.Linear(64, 32), tmp_path / "m.pt2", tmp_path / "m.pte"
    torch.export.save(torch.export.export(model, (x,)), source)
    monkeypatch.setenv("VKPTE_FORCE", force)
    found = vkpte("export", source, "-o", path, "--quantize", "int8", "--json").json
    with harness.load(path, PHONE) as program, torch.no_grad():
        error = measure(program.run(x)[0], model(x).numpy())
    assert found["check"]["gap_after_rounding"] < 1e-5
    assert found["check"]["gap"] == pytest.approx(error.relative, rel=1e-3)
    assert found["cost"]["snr_db"] == pytest.approx(error.snr_db, abs=0.01)


def test_compare_finds_no_fault_in_it(x, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32)).eval()
    path = export(model, (x,), tmp_path / "m.pte", quantize="int8").path
    monkeypatch.setenv("VKPTE_FORCE", PHONE)
    assert compare(model, path, (x,)).first_divergence is None
    with harness.load(path, PHONE) as program:
        capture(program, [np.asarray(x)], tmp_path / "phone.npz")
    assert compare(model, tmp_path / "phone.npz").first_divergence is None
