"""Pretrained models in int8, by `quantize` and by PT2E. `-s` prints the manual's figures."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images

import runtime_shim
from tests.export.checks import Model
from tests.export.test_pt2e import converted, int8_activations_int4_weights, vulkan, xnnpack
from vulkan_backend import export
from vulkan_backend.frontend.decompose import decompose

pytestmark = pytest.mark.slow
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"


def resnet():
    """The model, and scikit-learn's two photographs."""
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    pixels = processor(images=load_sample_images().images, return_tensors="pt")["pixel_values"]
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    return Model(lambda m, x: m.model(x)[0], model=model), pixels


def minilm():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    ids = tokenizer("The quick brown fox jumps over the lazy dog.", return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(MINILM)
    return Model(lambda m, x: m.model(x)[0], model=model), ids


def decibels(got, want):
    return 10 * np.log10(np.square(want).sum(-1) / np.square(got - want).sum(-1))


def test_resnet_with_int8_weights(tmp_path):
    model, pixels = resnet()
    size = sum(p.nbytes for p in model.parameters())
    report = export(model, (pixels,), tmp_path / "m.pte", quantize="int8")
    with runtime_shim.load(report.path) as program, torch.no_grad():
        (got,), want = program.run(pixels), model(pixels).numpy()
        shares = np.array([report.path.stat().st_size, program.stats.weight_bytes]) / size
    centred = (logits - logits.mean(-1, keepdims=True) for logits in (got, want))
    print(f"file, device: {shares}; {decibels(got, want)} dB, {decibels(*centred)} dB centred")
    assert shares.max() <= 0.28
    assert decibels(got, want).min() >= 30


class Stepwise(torch.fx.Interpreter):
    """Returns the codes of every quantised activation. Given eager's, it goes on from those."""

    def codes(self, x, given=None):
        self.given, self.found = given, []
        self.run(x)
        return self.found

    def call_function(self, target, args, kwargs):
        result = super().call_function(target, args, kwargs)
        if ".quantize_" not in str(target):
            return result
        self.found.append(result)
        return self.given[len(self.found) - 1] if self.given else result


@pytest.mark.parametrize(
    ("load", "quantise"),
    [
        (resnet, lambda m, x: converted(m, (x,), xnnpack(is_per_channel=True))),
        (minilm, lambda m, x: converted(m, (x,), xnnpack(is_per_channel=True))),
        (minilm, lambda m, x: converted(m, (x,), vulkan(is_dynamic=True))),
        (minilm, lambda m, _: int8_activations_int4_weights(m)),
    ],
    ids=["resnet static", "minilm static", "minilm dynamic", "minilm 8da4w"],
)
def test_every_layer_of_a_converted_model_is_within_one_step(load, quantise, tmp_path):
    """One code that rounds the other way moves many in later layers, so each gets eager's."""
    model, x = load()
    x = x[:1]
    traced = decompose(torch.export.export(quantise(model, x), (x,))).module(check_guards=False)
    with torch.no_grad():
        want = Stepwise(traced).codes(x)
    stepwise = Model(lambda m, x, *given: Stepwise(m.traced).codes(x, given))
    stepwise.traced = traced
    report = export(stepwise, (x, *want), tmp_path / "m.pte")
    assert not report.cpu_operators and len(want) > 20
    with runtime_shim.load(report.path) as running:
        pairs = zip(running.run(x, *want), want, strict=True)
        steps = np.concatenate([np.abs(a.astype(int) - b.numpy()).ravel() for a, b in pairs])
    print(f"{len(want)} tensors; {np.count_nonzero(steps)} of {steps.size} codes differ")
    assert steps.max() <= 1
    assert steps.mean() < 0.01
