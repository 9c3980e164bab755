"""Audio as people have them."""

import io

import av
import numpy as np
import pytest
import soundfile

from serialization import FileError, FormatError, InputError
from vkpte import read_audio


def tone(rate, pitch=440):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(("kind", "error"), [("wav", 1e-4), ("flac", 1e-4), ("mp3", 0.03)])
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_stereo_at_any_rate(tmp_path, kind, error, rate):
    best = {"compression_level": 0} if kind == "mp3" else {}
    path = tmp_path / f"s.{kind}"
    soundfile.write(path, np.c_[tone(rate), tone(rate, 700)], rate, **best)
    got = read_audio(path, 16000)
    assert (got.dtype, got.shape) == (np.float32, (8000,))
    expected = (tone(16000) + tone(16000, 700)) / 2
    np.testing.assert_allclose(got[500:-500], expected[500:-500], rtol=0, atol=error)


class Pipe(io.BytesIO):
    """An encoder cannot go back in it to write the length."""

    def seekable(self):
        return False


def encoded(kind, codec, samples, rate, file=io.BytesIO):
    with av.open(content := file(), "w", format=kind) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="flt", layout="mono")
        frame.rate, frame.pts = rate, 0
        for packet in (*stream.encode(frame), *stream.encode(None)):
            container.mux(packet)
    return content.getvalue()


def pitch_of(samples, rate=16000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize(
    ("kind", "codec", "file"),
    [
        ("ipod", "aac", io.BytesIO),
        ("webm", "libopus", Pipe),
        ("mp3", "mp3", Pipe),
        ("flac", "flac", Pipe),
        ("wav", "pcm_s16le", Pipe),
    ],
)
def test_what_phones_and_pipes_write(kind, codec, file, tmp_path):
    (path := tmp_path / "recording").write_bytes(
        encoded(kind, codec, np.tile(tone(48000), 4), 48000, file)
    )
    got = read_audio(path, 16000)
    assert len(got) / 16000 == pytest.approx(2, abs=0.1)
    assert (pitch_of(got), got.std()) == pytest.approx((440, 0.4 / 2**0.5), rel=0.06)


@pytest.mark.parametrize("rates", [(44100, 44100, 44100), (44100, 22050, 48000)])
def test_joined_mp3_files_are_read_to_the_end(rates, tmp_path):
    pitches = 300, 500, 700
    parts = (
        encoded("mp3", "mp3", np.tile(tone(r, p), 4), r)
        for r, p in zip(rates, pitches, strict=True)
    )
    (tmp_path / "joined.mp3").write_bytes(b"".join(parts))
    got = read_audio(tmp_path / "joined.mp3", 16000)
    assert len(got) / 16000 == pytest.approx(6, abs=0.3)
    assert [pitch_of(part) for part in np.array_split(got, 3)] == pytest.approx(pitches, abs=2)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", tone(8000), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(FormatError, match="not an audio file"):
        read_audio("list.wav", 8000)


def test_a_bad_rate_is_named():
    with pytest.raises(InputError, match="the rate is 0"):
        read_audio("a.wav", 0)


def test_an_array_has_its_channels_on_either_axis():
    stereo = np.c_[tone(100, 3), tone(100, 7)]
    for array in (stereo, stereo.T, stereo.mean(1)):
        np.testing.assert_allclose(read_audio(array, 100), stereo.mean(1), atol=1e-7)


def test_bad_files_and_arrays_are_named(tmp_path):
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 44100)
    soundfile.write(tmp_path / "whole.flac", tone(44100), 44100)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:3000])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("no sound at all")
    for item, kind, message in [
        (tmp_path / "none.wav", InputError, "none.wav has no samples"),
        (tmp_path / "cut.flac", FormatError, "cut.flac: .* damaged"),
        (tmp_path / "empty.wav", FormatError, "empty.wav: the file is empty"),
        (tmp_path / "text.wav", FormatError, "text.wav: not an audio file"),
        (tmp_path / "absent.wav", FileError, "absent.wav: cannot open"),
        (np.zeros(9, np.int16), InputError, "give floats"),
        (np.zeros((20, 20)), InputError, r"shape \[20, 20\]"),
        (np.array([0, np.nan]), InputError, "not finite"),
        (None, InputError, "a path or an array"),
    ]:
        with pytest.raises(kind, match=message):
            read_audio(item, 16000)
