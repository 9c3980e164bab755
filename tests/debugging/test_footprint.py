"""The peak device memory that `inspect` predicts, against what a run allocates."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from runtime_shim.debugging import predict_memory
from serialization.model import Model as File
from tests.export.checks import Model
from vkpte.bench.models import build
from vulkan_backend import export


def in_use(path, *inputs):
    """Other tests' programs may share the device, so its own peak says nothing here."""
    with runtime_shim.load(path) as program:
        before = program.stats.device_bytes
        program.run(*inputs)
        return program.stats.device_bytes - before, program.stats


def test_tied_weights_state_and_partitions_at_the_largest_shapes(tmp_path):
    def body(m, ids):
        hidden = m.table(ids).sigmoid().lgamma()
        m.total.add_(hidden.sum(0))
        return m.head(hidden.view(ids.shape[0], 2, -1).flip(1).flatten(1) * m.total).softmax(-1)

    table, head = nn.Embedding(500, 64), nn.Linear(64, 500)
    head.weight = table.weight
    model = Model(body, table=table, head=head, total=torch.zeros(64))
    path, shapes = tmp_path / "m.pte", (({0: Dim("n", max=96)},),)
    export(model, (torch.arange(5),), path, dynamic_shapes=shapes, weights=tmp_path / "w.ptd")
    used, stats = in_use(path, np.arange(96))
    (tmp_path / "w.ptd").unlink()
    with File(path) as file:
        predicted = predict_memory(file)
    assert not predicted.unplanned
    assert predicted.peak == pytest.approx(used, rel=0.01)
    assert (predicted.activations, predicted.state) == (stats.activation_bytes, stats.state_bytes)
    assert predicted.timeline[-1].weights == predicted.weights
    logits = 96 * 500 * 4
    assert 2 * logits <= max(moment.activations for moment in predicted.timeline) < 2.01 * logits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "resnet-50", "minilm", "vit", "distilgpt2", "smollm2"])
def test_the_benchmark_models_are_within_five_percent(name, tmp_path, vkpte):
    model, inputs = build(name)
    export(model, inputs, tmp_path / "m.pte")
    np.savez(tmp_path / "in.npz", **inputs)
    (method,) = vkpte("inspect", tmp_path / "m.pte", "--json").json["methods"]
    command = [sys.executable, "-m", "vkpte", "run", tmp_path / "m.pte", "-i", tmp_path / "in.npz"]
    run = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    (tmp_path / "m.pte").unlink()
    predicted = method["predicted_memory"]["peak_device_bytes"]
    print(f"{name}: predicted {predicted:,}, measured {run['stats']['peak_device_bytes']:,}")
    assert predicted == pytest.approx(run["stats"]["peak_device_bytes"], rel=0.05)
