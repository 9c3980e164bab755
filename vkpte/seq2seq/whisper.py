"""Reads Whisper's feature extractor and generation config as the file's speech settings."""

from typing import Any

import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from serialization import ExportError, InputError
from vkpte.sources import media
from vkpte.speech.settings import MelFilter, SpeechSettings
from vkpte.speech.spectrogram import log_mel

FIELDS = "do_sample", "temperature"
"""In transformers, Whisper samples only if its caller gives a temperature."""
_THRESHOLDS = "compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"
_TOLERANCE = 1e-3


def read_speech(model: Any, extractor: Any) -> tuple[SpeechSettings, torch.Tensor]:
    """The settings and a sample spectrogram. Raises ExportError if ours would differ."""
    kind, config = type(extractor).__name__, model.generation_config
    has_filters = all(hasattr(extractor, name) for name in ("mel_filters", "nb_max_frames"))
    if not (has_filters and hasattr(model.config, "max_source_positions")):
        raise ExportError(f"its {kind} makes no spectrogram of Whisper's kind")
    codes = {token.strip("<|>"): id for token, id in _field(config, "lang_to_id", {}).items()}
    thresholds: dict[str, Any] = {
        name: float(value) for name in _THRESHOLDS if (value := _field(config, name)) is not None
    }
    temperatures = config.temperature if isinstance(config.temperature, list | tuple) else [0]
    suppressed = _field(config, "suppress_tokens", [])
    settings = SpeechSettings(
        rate=extractor.sampling_rate,
        fft=extractor.n_fft,
        hop=extractor.hop_length,
        frames=extractor.nb_max_frames,
        filters=[_trimmed(weights) for weights in extractor.mel_filters.T],
        frames_per_timestamp=extractor.nb_max_frames // model.config.max_source_positions,
        languages=codes | {name: codes[c] for name, c in TO_LANGUAGE_CODE.items() if c in codes},
        tasks=_field(config, "task_to_id", {}),
        language=_field(config, "language"),
        task=_field(config, "task"),
        forced=_forced(config, model.config),
        timestamps=bool(_field(config, "return_timestamps")),
        no_timestamps=_field(config, "no_timestamps_token_id"),
        latest_start=_field(config, "max_initial_timestamp_index"),
        temperatures=[float(temperature) for temperature in temperatures],
        condition_on_prev_tokens=bool(_field(config, "condition_on_prev_tokens")),
        previous_start=_field(config, "prev_sot_token_id", next(iter(suppressed[-2:-1]), None)),
        **thresholds,
    )
    try:
        settings.opening(None, None)
        settings.check_thresholds()
    except InputError as error:
        raise ExportError(f"its generation config cannot be applied: {error}") from None
    audio = media.audio(0, settings.frames * settings.hop // 6, settings.rate)
    sample = extractor(audio, sampling_rate=settings.rate, return_tensors="pt")["input_features"]
    ours = log_mel(audio, settings)[None]
    if ours.shape != sample.shape or not np.abs(ours - sample.numpy()).max() <= _TOLERANCE:
        raise ExportError(f"its {kind} does more than Whisper's log-mel spectrogram")
    return settings, sample.float()


def _field(config: Any, name: str, default: Any = None) -> Any:
    value = getattr(config, name, None)
    return default if value is None else value


def _trimmed(weights: np.ndarray) -> MelFilter:
    used = np.flatnonzero(weights)
    first, last = (used[0], used[-1]) if used.size else (0, 0)
    return MelFilter(int(first), weights[first : last + 1].tolist())


def _forced(config: Any, model_config: Any) -> list[int | None]:
    pairs = _field(config, "forced_decoder_ids", _field(model_config, "forced_decoder_ids", []))
    if [place for place, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise ExportError(
            f"its forced_decoder_ids, {pairs}, do not follow the first token in order"
        )
    return [token for _, token in pairs]
