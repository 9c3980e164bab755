"""Whisper's languages, tasks, timestamps and long sounds, against transformers' `generate`."""

import json
import types

import numpy as np
import pytest
import soundfile
import torch
import transformers

from runtime_shim.generation import Generator
from serialization import ExportError, FormatError, InputError, UnsupportedError
from tests.language import pairs, tiny
from vkpte.seq2seq import export_seq2seq
from vkpte.seq2seq.whisper import read_speech
from vkpte.sources import media
from vkpte.speech import transcribe
from vkpte.speech.settings import OBJECT, SpeechSettings
from vkpte.speech.spectrogram import log_mel
from vkpte.speech.timestamps import Timestamps

RATE = 16000
MODEL, EXTRACTOR = pairs.whisper()
SETTINGS, _ = read_speech(MODEL, EXTRACTOR)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    processor = types.SimpleNamespace(tokenizer=tiny.tokenizer(), feature_extractor=EXTRACTOR)
    report = export_seq2seq(MODEL, processor, tmp_path_factory.mktemp("whisper") / "m.pte")
    assert not report.cpu_operators
    assert not report.notes
    return report.path


@pytest.fixture(scope="module")
def generator(path):
    with Generator(path) as opened:
        yield opened


def features_of(sound):
    whole = {"truncation": False, "padding": "longest"} if len(sound) > EXTRACTOR.n_samples else {}
    options = {"sampling_rate": RATE, "return_tensors": "pt", "return_attention_mask": True}
    return EXTRACTOR(sound, **options, **whole)


@pytest.mark.parametrize("samples", [1, 5001, 32000, 32001, 100_001])
def test_the_spectrogram_is_the_feature_extractors(samples):
    sound = media.audio(1, samples, RATE)
    expected = features_of(sound).input_features[0]
    np.testing.assert_allclose(log_mel(sound, SETTINGS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (1, {}),
        (1.5, {"language": "German"}),
        (1.5, {"task": "translate"}),
        (2, {"language": "en", "task": "translate", "timestamps": True}),
        (5.3, {}),
        (4.1, {"language": "de"}),
    ],
)
def test_tokens_and_times_are_transformers(generator, seconds, options):
    sound = media.audio(len(options), int(seconds * RATE), RATE)
    theirs = {name.replace("timestamps", "return_timestamps"): v for name, v in options.items()}
    expected = MODEL.generate(**features_of(sound), **theirs, return_segments=True)
    seen = []
    result = transcribe(generator, sound, on_segment=seen.append, **options)
    assert result.tokens == expected["sequences"][0].tolist()
    assert seen == result.segments
    if seconds >= pairs.SECONDS:
        times = [(float(s["start"]), float(s["end"])) for s in expected["segments"][0]]
        np.testing.assert_allclose([(s.start, s.end) for s in seen], times, atol=1e-6)
    if "language" not in options:
        detected = MODEL.detect_language(features_of(sound).input_features, num_segment_frames=200)
        assert SETTINGS.languages[result.language] == detected


@pytest.mark.parametrize(
    "options",
    [
        {"condition_on_prev_tokens": True},
        {"logprob_threshold": 0.0, "no_speech_threshold": 0.0},
        {"logprob_threshold": 0.0, "no_speech_threshold": 1.0},
        {"logprob_threshold": -99.0, "no_speech_threshold": 0.0},
    ],
)
def test_silence_and_earlier_text_count_as_in_transformers(generator, options):
    sound = media.audio(0, 5 * RATE, RATE)
    expected = MODEL.generate(**features_of(sound), temperature=0.0, **options)[0].tolist()
    assert transcribe(generator, sound, **options).tokens == expected


def test_a_window_falls_back_just_where_transformers_does(generator):
    sound, vocabulary = media.audio(0, RATE, RATE), MODEL.config.vocab_size
    wanted = {"return_dict_in_generate": True, "output_scores": True}
    made = MODEL.generate(**features_of(sound), **wanted)
    tokens = made.sequences[0, -len(made.scores) :]
    logprob = float(MODEL._retrieve_avg_logprobs([s[0] for s in made.scores], tokens, 0.0))
    ratio = MODEL._retrieve_compression_ratio(tokens, vocabulary)
    cold, hot = (
        transcribe(generator, sound, temperature=t, seed=0).windows[0].tokens for t in (0, 2)
    )
    assert cold != hot
    for options, expected in [
        ({"logprob_threshold": logprob - 1e-3, "compression_ratio_threshold": ratio}, cold),
        ({"logprob_threshold": logprob + 1e-3}, hot),
        ({"compression_ratio_threshold": ratio - 1e-3}, hot),
    ]:
        assert (
            transcribe(generator, sound, temperature=(0, 2), seed=0, **options).windows[0].tokens
            == expected
        )


def test_the_checkpoints_thresholds_are_stored_and_the_flags_reach_them(
    path, vkpte, tmp_path, monkeypatch
):
    own = {"logprob_threshold": -1, "no_speech_threshold": 0.6, "temperature": [0, 0.4]}
    for name, value in own.items():
        monkeypatch.setattr(MODEL.generation_config, name, value, raising=False)
    stored = SpeechSettings.for_model(read_speech(MODEL, EXTRACTOR)[0].to_bytes(), 10**6, "m.pte")
    assert [stored.logprob_threshold, stored.no_speech_threshold, stored.temperatures] == [
        *own.values()
    ]
    soundfile.write(tmp_path / "a.wav", media.audio(0, RATE, RATE), RATE)
    flags = ["--audio", tmp_path / "a.wav", "--no-speech-threshold", 0, "--json"]
    assert "needs a logprob_threshold" in vkpte("generate", path, *flags).err
    flags += ["--logprob-threshold", 0, "--temperature", 0, "--temperature", 1]
    assert vkpte("generate", path, *flags).json["segments"] == []


def test_timestamps_are_restricted_and_cut_as_in_transformers():
    rules = Timestamps(pairs.NO_TIMESTAMPS + 1, pairs.END, 10)
    theirs = transformers.WhisperTimeStampLogitsProcessor(MODEL.generation_config, 1)
    random, endings = np.random.default_rng(0), set()
    for _ in range(60):
        written = []
        for _ in range(random.integers(1, 12)):
            logits = random.normal(size=MODEL.config.vocab_size).astype(np.float32)
            logits[: rules.zero] += random.normal(2, 2)
            expected = theirs(torch.tensor([[0, *written]]), torch.tensor(logits[None]))[0]
            rules.restrict(written, logits)
            np.testing.assert_array_equal(logits, expected)
            written.append(int(logits.argmax()))
        arguments = torch.tensor(written), [None], torch.zeros(1), rules.zero, torch.tensor([200])
        segments, advance = MODEL._retrieve_segment(
            *arguments, 1, 0.5, 2, 0, 0, False, arguments[0]
        )
        spans, resume = rules.spans(written, 100)
        assert spans == [(s["tokens"].tolist(), s["start"], s["end"]) for s in segments]
        assert (100 if resume is None else resume) == advance // 2
        endings.add((len(spans) > 1, resume is None))
    assert len(endings) == 4


def test_the_command_takes_a_file_as_people_have_it(path, generator, vkpte, tmp_path):
    sound = media.audio(0, 3 * 44100, 44100)
    soundfile.write(tmp_path / "a.flac", np.stack([sound, sound], 1), 44100)
    expected = transcribe(generator, tmp_path / "a.flac", language="de")
    arguments = "generate", path, "--audio", tmp_path / "a.flac", "--language", "de"
    result = vkpte(*arguments, "--json").json
    assert (result["tokens"], result["language"]) == (expected.tokens, "de")
    assert f"- {expected.segments[0].end:7.2f}] " in vkpte(*arguments, "--timestamps").out
    assert "--stop does not apply" in vkpte(*arguments, "--stop", ".").err
    assert "takes --audio" in vkpte("generate", path).err


def test_wrong_options_name_the_cause(generator):
    sound = media.audio(0, 3 * RATE, RATE)
    for options, cause in [
        ({"language": "xx"}, "no language 'xx'; it has de, en$"),
        ({"task": "sing"}, "it has transcribe, translate"),
        ({"timestamps": False}, "over 2 seconds needs timestamps"),
    ]:
        with pytest.raises(InputError, match=cause):
            transcribe(generator, sound, **options)
    with pytest.raises(InputError, match="reads input_features, and not text"):
        generator.generate("Hi")
    noisy = transformers.WhisperFeatureExtractor(16, chunk_length=pairs.SECONDS, dither=0.1)
    with pytest.raises(ExportError, match="does more than"):
        read_speech(MODEL, noisy)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"version": 2}, UnsupportedError),
        ({"hop": 0}, FormatError),
        ({"frames": 2**40}, FormatError),
        ({"filters": [{"first": 201, "weights": [1.0]}]}, FormatError),
        ({"languages": {"en": 10**6}}, FormatError),
        ({"tasks": []}, FormatError),
    ],
)
def test_damaged_settings(change, error):
    content = json.dumps(json.loads(SETTINGS.to_bytes()) | change).encode()
    with pytest.raises(error, match=OBJECT):
        SpeechSettings.for_model(content, MODEL.config.vocab_size, "m.pte")
