"""Pretrained models from Hugging Face, unmodified."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import runtime_shim
from tests.models.apart import check_model, padded_tokens
from vkpte.sources import load_source, media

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
    # T5 asks that its `wo` layers stay float32.
    sizes = (p.nbytes * (1 if ".wo." in n else 0.5) for n, p in source.model.named_parameters())
    assert report.weight_bytes <= 1.02 * sum(sizes)


@slow
def test_a_rerankers_scores_equal_transformers(tmp_path, vkpte):
    name, path = "cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path / "m.pte"
    report = vkpte("export", name, "-o", path, "--max-batch", 4, "--max-length", 64, "--json").json
    assert report["check"]["gap"] < 1e-4
    passages = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        ["How many people live in Berlin?"] * 2, passages, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    older = tokens["input_ids"], tokens["attention_mask"]
    with torch.no_grad(), runtime_shim.load(path) as program:
        (scores,), expected = program.run(**tokens), model(**tokens).logits
        print(scores.ravel(), expected.ravel(), program.run(*older)[0].ravel())
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        np.testing.assert_allclose(program.run(*older)[0], model(*older).logits, atol=1e-4)
    assert scores[0, 0] == pytest.approx(8.61, abs=0.01)


@slow
def test_timms_resnet_keeps_its_classifier(tmp_path, vkpte):
    timm = pytest.importorskip("timm")
    name, path = "timm/resnet18.a1_in1k", tmp_path / "m.pte"
    assert vkpte("export", name, "-o", path, "--json").json["check"]["gap"] < 1e-4
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = transform(Image.fromarray(media.image(1, 300, 400)))[None]
    with torch.no_grad(), runtime_shim.load(path) as program:
        (logits,), expected = program.run(pixels), model(pixels).numpy()
    print(f"{logits.shape}, largest difference {np.abs(logits - expected).max():.1e}")
    assert logits.shape == (1, 1000)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
