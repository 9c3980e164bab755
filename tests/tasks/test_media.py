"""Image classification and CTC speech, from files as people have them."""

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from serialization import InputError
from tests.models.checkpoints import configure
from tests.tasks.judging import label_gap, their_pipeline
from vkpte import pipeline, read_audio
from vkpte.sources import media


def test_pictures_of_every_kind(made, vkpte, tmp_path):
    folder, path = made("pictures")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(media.image(0, 45, 70)).save(tmp_path / "turned.jpg", exif=turned)
    for row, mode in enumerate(["L", "LA", "RGBA", "P", "1", "CMYK"], 1):
        picture = Image.fromarray(media.image(row, 50, 21 * row)).convert(mode)
        picture.save(tmp_path / f"{mode}.tiff")
    paths = sorted(map(str, tmp_path.iterdir()))
    expected = their_pipeline("image-classification", folder)(paths)
    flags = [word for each in paths for word in ("--image", each)]
    assert label_gap(vkpte("run", path, *flags, "--json").json, expected) < 1e-5
    with pipeline(path) as ours:
        others = [Image.open(paths[-1]), np.asarray(Image.open(tmp_path / "RGBA.tiff"))]
        assert label_gap(ours(others), expected[:-3:-1]) < 1e-5
    assert "gone.png: cannot open" in vkpte("run", path, "--image", tmp_path / "gone.png").err


@pytest.mark.slow
def test_timm_keeps_its_own_preprocessing(vkpte, tmp_path):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "hf", safe_serialization=True)
    configure(tmp_path / "hf", model_args=None)  # transformers cannot load those that timm writes.
    result = vkpte("export", tmp_path / "hf", "-o", tmp_path / "m.pte")
    assert "images of [160, 160]" in result.err
    pictures = [Image.fromarray(media.image(row, 80, 50 + 41 * row)) for row in range(3)]
    theirs = transformers.pipeline("image-classification", str(tmp_path / "hf"))
    with pipeline(tmp_path / "m.pte") as ours:
        assert label_gap(ours(pictures, top_k=5), theirs(pictures)) < 1e-5


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16000), ("a.flac", 44100), ("a.mp3", 44100)])
def test_sounds_of_every_kind(name, rate, made, vkpte, tmp_path):
    folder, path = made("speech")
    channels = np.stack([media.audio(row, rate * 3 // 2, rate) for row in range(2)], axis=1)
    soundfile.write(tmp_path / name, channels, rate)
    heard = read_audio(tmp_path / name, 16000)
    expected = transformers.pipeline("automatic-speech-recognition", folder)(heard)
    assert len(set(expected["text"])) > 5
    assert vkpte("run", path, "--audio", tmp_path / name, "--json").json == expected
    assert vkpte("run", path, "--audio", tmp_path / name).out == expected["text"] + "\n"


def test_sounds_of_any_length_within_the_bounds(made):
    folder, path = made("speech")
    sounds = [media.audio(0, count, 16000) for count in (9001, 800, 9001, 40000)]
    expected = transformers.pipeline("automatic-speech-recognition", folder)(sounds)
    with pipeline(path) as ours:
        assert ours(sounds) == expected
        with pytest.raises(InputError, match=r"lasts 61 s.* to 60 s; .* --max-length 976000"):
            ours(np.zeros(61 * 16000))
        with pytest.raises(InputError, match=r"item 2 lasts 0.001 s, and .* takes from"):
            ours([sounds[0], np.zeros(16)])
