"""VITS, from a text to a .wav file."""

import json
import random
import wave

import numpy as np
import pytest
import torch
import transformers

from tests.models.checkpoints import save
from vkpte.sources.pretrained.fast_tokenizers import as_fast

LETTERS = "k'z y-ieh_saltfrvé0"


def tokenizer(folder, **options):
    """As the MMS checkpoints have it, the blank is also a letter."""
    (path := folder / "vocab.json").write_text(json.dumps({c: at for at, c in enumerate(LETTERS)}))
    return transformers.VitsTokenizer(str(path), phonemize=False, **options)


@pytest.mark.parametrize("padding", ["k", "<pad>"])
def test_its_tokenizer_is_stored(padding, tmp_path):
    own, chooser = tokenizer(tmp_path, pad_token=padding), random.Random(0)
    stored = as_fast(own).backend_tokenizer
    for length in [*range(12)] * 20:
        text = "".join(chooser.choices(LETTERS + "kkK  É!\n東", k=length))
        assert stored.encode(text).ids == own.encode(text), text


@pytest.mark.slow
def test_a_text_becomes_speech(vkpte, tmp_path):
    config = transformers.VitsConfig(
        hidden_size=16, num_hidden_layers=1, ffn_dim=16, flow_size=8, spectrogram_bins=9,
        upsample_initial_channel=16, upsample_rates=[4, 2], upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3]], prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1, duration_predictor_num_flows=2,
        depth_separable_num_layers=1, noise_scale=0.0, noise_scale_duration=0.0,
    )  # fmt: skip
    torch.manual_seed(0)
    model, own = transformers.VitsModel(config).eval(), tokenizer(tmp_path, pad_token="k")
    save("hf", model, own)
    exported = vkpte("export", "hf", "-o", "m.pte", "--max-predicted-size", "9000")
    assert exported.status == 0 and "up to 9000" in exported.out, exported
    assert vkpte("run", "m.pte", "--text", "The ferry leaves!", "-o", "out.wav").status == 0
    expected = model(**own("The ferry leaves!", return_tensors="pt")).waveform[0].detach()
    with wave.open("out.wav") as audio:
        assert audio.getframerate() == config.sampling_rate
        samples = np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / 32767
    np.testing.assert_allclose(samples, expected, atol=2e-4)
