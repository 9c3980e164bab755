"""Pretrained models from Hugging Face, unmodified."""

import pytest

from tests.models.apart import check_model, padded_tokens
from vkpte.sources import load_source

slow = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    "name",
    [
        "microsoft/resnet-50",
        pytest.param("google/vit-base-patch16-224", marks=slow),
        pytest.param("facebook/dinov2-small", marks=slow),
        pytest.param("facebook/wav2vec2-base-960h", marks=slow),
        pytest.param("openai/whisper-tiny", marks=slow),
        pytest.param("google-t5/t5-small", marks=slow),
    ],
)
def test_made_up_inputs(name, tmp_path):
    source = load_source(name)
    check_model(tmp_path, source.model, source.inputs)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(MINILM, marks=slow),
        pytest.param("distilbert/distilgpt2", marks=slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=slow),
    ],
)
def test_padded_text(name, tmp_path):
    source = load_source(name, inputs=padded_tokens(2, 24))
    report = check_model(tmp_path, source.model, source.inputs)
    # Tied weights count once among the parameters, and must count once in the file.
    assert report.weight_bytes <= 1.01 * sum(p.nbytes for p in source.model.parameters())


def test_minilm_with_dynamic_batch_and_length(tmp_path):
    source = load_source(MINILM, inputs=padded_tokens(2, 24), max_batch=4, max_length=64)
    later = [padded_tokens(*shape) for shape in ((1, 7), (4, 64), (3, 1), (2, 24))]
    check_model(tmp_path, source.model, source.inputs, later, source.dynamic_shapes)


@slow
@pytest.mark.parametrize("name", [MINILM, "microsoft/resnet-50", "google-t5/t5-small"])
def test_half_precision(name, tmp_path):
    source = load_source(name)
    report = check_model(tmp_path, source.model, source.inputs, precision="fp16", tolerance=1e-2)
    assert report.weight_bytes <= 0.51 * sum(p.nbytes for p in source.model.parameters())
