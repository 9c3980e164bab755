"""Sounds as people have them."""

import numpy as np
import pytest
import soundfile

from serialization import FileError, FormatError, InputError
from vkpte.media.sounds import read_sound


def tone(rate, pitch=440):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(("kind", "error"), [("wav", 1e-4), ("flac", 1e-4), ("mp3", 0.03)])
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_stereo_at_any_rate(tmp_path, kind, error, rate):
    best = {"compression_level": 0} if kind == "mp3" else {}
    path = tmp_path / f"s.{kind}"
    soundfile.write(path, np.c_[tone(rate), tone(rate, 700)], rate, **best)
    got = read_sound(path, 16000)
    assert (got.dtype, got.shape) == (np.float32, (8000,))
    expected = (tone(16000) + tone(16000, 700)) / 2
    np.testing.assert_allclose(got[500:-500], expected[500:-500], rtol=0, atol=error)


def test_an_array_has_its_channels_on_either_axis():
    stereo = np.c_[tone(100, 3), tone(100, 7)]
    for array in (stereo, stereo.T, stereo.mean(1)):
        np.testing.assert_allclose(read_sound(array, 100), stereo.mean(1), atol=1e-7)


def test_bad_sounds_are_named(tmp_path):
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 44100)
    soundfile.write(tmp_path / "whole.flac", tone(44100), 44100)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:3000])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("no sound at all")
    for item, kind, message in [
        (tmp_path / "none.wav", InputError, "none.wav has no samples"),
        (tmp_path / "cut.flac", FormatError, "cut.flac: .* damaged"),
        (tmp_path / "empty.wav", FormatError, "empty.wav: the file is empty"),
        (tmp_path / "text.wav", FormatError, "text.wav: not a WAV"),
        (tmp_path / "absent.wav", FileError, "absent.wav: cannot open"),
        (np.zeros(9, np.int16), InputError, "give floats"),
        (np.zeros((20, 20)), InputError, r"shape \[20, 20\]"),
        (np.array([0, np.nan]), InputError, "not finite"),
        (None, InputError, "a path or an array"),
    ]:
        with pytest.raises(kind, match=message):
            read_sound(item, 16000)
