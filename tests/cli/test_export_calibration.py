"""`vkpte export` with calibration and a budget of bits, and the cost in its report."""

from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.models.architectures import DECODER
from tests.models.checkpoints import bert, save, tokenizer
from vkpte.files.calibration_data import WINDOWS, text_windows
from vkpte.sources import media

pytestmark = pytest.mark.usefixtures("folder")


def samples(count):
    random = np.random.default_rng(0)
    return {"shift": random.normal(size=(count, 3)), "x": random.normal(size=(count, 64))}


@pytest.mark.parametrize("options", [["--bits", "4"], ["--quantize", "int4", "--target", "stock"]])
def test_calibrated_weights_are_checked_as_the_file_holds_them(options, vkpte):
    np.savez("data.npz", **samples(200))
    arguments = "base.pt2", "-o", "m.pte", "--json", "--calibration-data", "data.npz", *options
    found = vkpte("export", *arguments).json
    check, cost = found["check"], found["cost"]
    assert check["gap_after_rounding"] < 1e-5 < check["gap"]
    assert cost["snr_db"] == pytest.approx(-20 * np.log10(check["gap"]), abs=0.01)
    assert (cost["kl"], cost["worst_layers"].keys()) == (None, {"backbone.weight", "head.weight"})


def test_a_language_model_reports_its_divergence(vkpte):
    config = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 1}, initializer_range=0.2)
    save("hf", transformers.LlamaForCausalLM(config), tokenizer())
    options = "--max-context", "32", "--quantize", "int4", "--calibrate"
    out = vkpte("export", "hf", "-o", "m.pte", *options).out
    for part in "bits a weight", "cost: KL 0.", "over 32 tokens", "worst layers: 'model.", "alike":
        assert part in out


def test_an_encoder_is_calibrated_on_a_text(vkpte):
    save("hf", bert(num_hidden_layers=1), tokenizer())
    Path("data.txt").write_text(media.story())
    options = "--length", "8", "--quantize", "int4", "--calibration-data", "data.txt", "--json"
    found = vkpte("export", "hf", "-o", "m.pte", *options).json
    assert found["check"]["gap_after_rounding"] < 1e-4
    assert not any("calibration" in note for note in found["notes"])


def test_windows_are_spread_over_a_long_text_and_have_its_special_tokens():
    words = tokenizer()
    windows = text_windows("a " * 50_000 + "z " * 50_000, words, 10)
    assert windows.shape == (WINDOWS, 10)
    assert words.decode(windows[0]) == f"[CLS] {'a ' * 8}[SEP]"
    assert words.decode(windows[-1]) == f"[CLS] {'z ' * 8}[SEP]"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--calibrate"], "add --quantize or --bits"),
        (["--bits", "4", "--calibrate"], "give --calibration-data"),
        (["--bits", "4", "--calibration-data", "absent.txt"], "absent.txt"),
        (["--bits", "4", "--calibration-data", "base.pte"], "not a UTF-8 text"),
        (["--bits", "4", "--calibration-data", "base.npy"], "takes x, shift"),
        (["--bits", "4", "--calibration-data", "odd.npz"], "batches of 2"),
        (["--bits", "4", "--calibration-data", "ragged.npz"], "count the same samples"),
        (["--bits", "9"], "from 3.5 to 8.5"),
    ],
)
def test_mistakes(options, cause, vkpte):
    np.savez("odd.npz", **samples(3))
    np.savez("ragged.npz", **samples(4) | {"x": np.zeros((2, 64))})
    result = vkpte("export", "base.pt2", "-o", "m.pte", *options)
    assert result.status != 0 and cause in result.err
    assert not Path("m.pte").exists()
