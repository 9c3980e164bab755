"""The report says what a user would not expect, and a tracing failure says where it happened."""

import inspect

import pytest
import torch
from torch import nn

from serialization import ExportError
from tests.export.checks import Model
from vulkan_backend import export

rn = torch.randn


def notes(folder, model, x, **options):
    report = export(model, (x,), folder / "m.pte", **options)
    assert all(note in str(report) for note in report.notes)
    return report.notes


def test_training_mode(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    (note,) = notes(tmp_path, model, rn(2, 2, 6, 6))
    assert "layer '1' (BatchNorm2d)" in note and "eval()" in note
    assert notes(tmp_path, model.eval(), rn(2, 2, 6, 6)) == ()
    model[1].train()
    assert notes(tmp_path, model, rn(2, 2, 6, 6)) == (note,)


def test_quantise_that_changes_nothing(tmp_path):
    (note,) = notes(tmp_path, nn.LayerNorm(5).eval(), rn(1, 2, 5, 5), quantize="int8")
    assert "quantize='int8' changed nothing" in note


def test_quantise_that_leaves_a_large_weight_out(tmp_path):
    model = nn.Sequential(nn.LayerNorm((300, 64)), nn.Linear(64, 8)).eval()
    (note,) = notes(tmp_path, model, rn(1, 300, 64), quantize="int4")
    assert note.endswith("left out '0.weight', '0.bias'")


def test_state_is_no_weight_that_quantise_leaves_out(tmp_path):
    parts = {"layer": nn.Linear(8, 200), "total": torch.zeros(200, 200)}
    model = Model(lambda m, x: m.total.add_(m.layer(x)) * 2, **parts).eval()
    assert notes(tmp_path, model, rn(1, 8), quantize="int8") == ()


def test_int4_that_falls_back(tmp_path):
    model = nn.Sequential(nn.Linear(64, 20), nn.Linear(20, 48), nn.Linear(48, 8)).eval()
    to_int8, smaller = notes(tmp_path, model, rn(1, 64), quantize="int4")
    assert to_int8.startswith("'1.weight' fell back to int8")
    assert smaller.startswith("'2.weight' fell back to groups of 24")
    assert notes(tmp_path, model, rn(1, 64), quantize="int8") == ()


def test_the_default_target_gives_the_cpp_runtime_one_line(tmp_path):
    model = Model(lambda m, x: x.erf().sort()[0].cumsum(0).atan())
    report = export(model, (rn(5),), tmp_path / "m.pte")
    assert len(report.stock.stops) > 1
    _, line = str(report).splitlines()
    assert "target='stock'" in line and "cannot" not in line


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_tracing_failure_names_its_layer_and_line(tmp_path):
    line = inspect.getsourcelines(Gate.forward)[1] + 1
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU(), Gate()))
    words = rf"in layer '1\.1' \(test_notes\.py:{line}\): a branch .* torch\.cond"
    with pytest.raises(ExportError, match=words):
        export(model, (rn(3),), tmp_path / "m.pte")
    with pytest.raises(ExportError, match=rf"'forward' at test_notes\.py:{line}:"):
        export(Gate(), (rn(3),), tmp_path / "m.pte")


def test_a_failure_inside_one_of_torchs_layers(tmp_path):
    shared = nn.Linear(4, 4)
    model = Model(lambda m, x: m.head(m.a(m.b(x))), a=shared, b=shared, head=nn.Linear(5, 2))
    with pytest.raises(ExportError, match=r"in layer 'head' \(test_notes\.py:\d+\)"):
        export(model, (rn(1, 4),), tmp_path / "m.pte")
