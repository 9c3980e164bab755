"""VITS, from a text to a .wav file."""

import random
import wave

import numpy as np
import pytest
import transformers

from tests.tasks import checkpoints
from vkpte.sources.pretrained.fast_tokenizers import as_fast


@pytest.mark.parametrize("padding", ["k", "<pad>"])
def test_its_tokenizer_is_stored(padding, tmp_path):
    own, chooser = checkpoints.letters(tmp_path, padding), random.Random(0)
    stored = as_fast(own).backend_tokenizer
    for length in [*range(12)] * 20:
        text = "".join(chooser.choices(checkpoints.LETTERS + "kkK  É!\n東", k=length))
        assert stored.encode(text).ids == own.encode(text), text


@pytest.mark.slow
def test_a_text_becomes_speech(vkpte, tmp_path):
    folder = checkpoints.speaking(tmp_path / "hf")
    model = transformers.VitsModel.from_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    exported = vkpte("export", folder, "-o", "m.pte", "--max-predicted-size", "9000")
    assert exported.status == 0 and "up to 9000" in exported.out, exported
    assert vkpte("run", "m.pte", "--text", "The ferry leaves!", "-o", "out.wav").status == 0
    expected = model(**own("The ferry leaves!", return_tensors="pt")).waveform[0].detach()
    with wave.open("out.wav") as audio:
        assert audio.getframerate() == model.config.sampling_rate
        samples = np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / 32767
    np.testing.assert_allclose(samples, expected, atol=2e-4)
