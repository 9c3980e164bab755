"""Encoder-decoders answer with the text that transformers' `generate` gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from serialization import InputError
from tests.language import pairs, tiny
from vkpte import InputNote, pipeline
from vkpte.seq2seq import export_seq2seq
from vkpte.sources import media


def greedy(model, steps, **inputs):
    tokens = model.generate(**inputs, max_new_tokens=steps, do_sample=False)[0]
    text = tiny.tokenizer().decode(tokens, skip_special_tokens=True)
    assert text
    return {"text": text}


def test_texts(vkpte, tmp_path):
    model, path, texts = pairs.text_model("bart"), tmp_path / "m.pte", ["Hi there", "Why not?"]
    export_seq2seq(model, tiny.tokenizer(), path)
    ids = (torch.tensor([tiny.tokenizer().encode(text)]) for text in texts)
    expected = [greedy(model, 9, input_ids=each) for each in ids]
    with pipeline(path) as ours:
        with pytest.warns(InputNote, match="item . stops at 9 tokens"):
            assert ours(texts, max_tokens=9) == expected
        for item, cause in (("a", "b"), "is a pair"), ("x" * 65, "65 tokens.*takes 64"):
            with pytest.raises(InputError, match=cause):
                ours(item)
        with pytest.warns(InputNote, match="stops at 9 tokens"):
            cut = ours("x" * 64 + "yz", max_tokens=9, truncation=True)
        assert cut == greedy(model, 9, input_ids=torch.tensor([tiny.tokenizer().encode("x" * 64)]))
    assert vkpte("run", path, "--text", texts[0], "--max-tokens", 9, "--json").json == expected[0]
    assert "top_k is for" in vkpte("run", path, "--text", "Hi", "--top-k", 1).err


def test_a_picture(vkpte, tmp_path):
    (model, processor), path = pairs.trocr(), tmp_path / "m.pte"
    export_seq2seq(model, processor, path)
    picture = Image.fromarray(media.image(1, 50, 170))
    picture.save(tmp_path / "line.png")
    result = vkpte("run", path, "--image", tmp_path / "line.png", "--max-tokens", 9, "--json")
    assert result.json == greedy(model, 9, **processor(picture, return_tensors="pt"))
    assert "give --image, not --text" in vkpte("run", path, "--text", "Hi").err


def test_speech(vkpte, tmp_path):
    (model, extractor), path = pairs.whisper(), tmp_path / "m.pte"
    export_seq2seq(
        model, SimpleNamespace(tokenizer=tiny.tokenizer(), feature_extractor=extractor), path
    )
    sound = media.audio(0, 16000, 16000)
    soundfile.write(tmp_path / "a.wav", np.stack([sound, sound], 1), 16000, "FLOAT")
    features = extractor(sound, sampling_rate=16000, return_tensors="pt")
    expected = {code: greedy(model, 9, **features, language=code) for code in ("en", "de")}
    assert expected["en"] != expected["de"]
    for code, answer in expected.items():
        flags = "--audio", tmp_path / "a.wav", "--language", code, "--max-tokens", 9, "--json"
        assert vkpte("run", path, *flags).json == answer
