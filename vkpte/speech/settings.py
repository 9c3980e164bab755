"""What a speech model's file says of its spectrogram, languages, tasks and timestamps."""

import math
from dataclasses import dataclass, field

from serialization.errors import FormatError, InputError
from serialization.io.records import JsonRecord

OBJECT = "speech.json"

_MOST_SAMPLES = 2**24
_MOST_FILTERS = 1024


@dataclass(frozen=True)
class MelFilter:
    first: int
    """The lowest frequency bin that it reads."""
    weights: list[float]


@dataclass
class SpeechSettings(JsonRecord):
    NOUN = f"object {OBJECT!r}"

    rate: int
    fft: int
    """Samples in a frame."""
    hop: int
    """Samples from one frame to the next."""
    frames: int
    """Frames in a window, which is what the encoder takes at once."""
    filters: list[MelFilter]
    frames_per_timestamp: int
    languages: dict[str, int]
    """Each one's token, by its code and by its English names. The codes come first."""
    tasks: dict[str, int]
    language: str | None
    task: str | None
    timestamps: bool
    """With `language` and `task`, the model's own defaults."""
    forced: list[int | None]
    """The tokens after the first, when no language or task is chosen. None is left open."""
    no_timestamps: int | None
    """The token that turns timestamps off. All later tokens are timestamps."""
    latest_start: int | None
    """The largest timestamp that a window may begin with."""
    temperatures: list[float] = field(default_factory=lambda: [0.0])
    """A window is decoded at each in turn, until its text passes the thresholds."""
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None
    condition_on_prev_tokens: bool = False
    """With the thresholds, this means what it does in transformers."""
    previous_start: int | None = None
    """The token that opens the earlier text, when a window gets that as its prompt."""

    @classmethod
    def for_model(cls, content: bytes, vocabulary: int, origin: str) -> "SpeechSettings":
        settings = cls.from_bytes(content, origin)
        if invalid := settings.invalid_part(vocabulary):
            raise FormatError(f"{origin}: its {cls.NOUN} has invalid {invalid}")
        return settings

    def check_thresholds(self) -> None:
        if self.no_speech_threshold is not None and self.logprob_threshold is None:
            raise InputError("no_speech_threshold needs a logprob_threshold too")
        if self.no_speech_threshold is not None and self.no_timestamps is None:
            raise InputError("no_speech_threshold needs a model that has timestamps")

    def opening(self, language: str | None, task: str | None) -> list[int | None]:
        """The tokens between the first and the one for timestamps. None is a language to detect."""
        language, task = language or self.language, task or self.task
        tokens = [] if language or task else list(self.forced)
        if language:
            tokens[:1] = [_token(self.languages, language.lower().strip("<|>"), "language")]
        elif self.languages and (not tokens or tokens[0] is None):
            tokens[:1] = [None]
        if task or (language and self.tasks):
            tokens.append(_token(self.tasks, task or "transcribe", "task"))
        return [
            token
            for place, token in enumerate(tokens)
            if (token != self.no_timestamps if token is not None else not place and self.languages)
        ]

    def invalid_part(self, vocabulary: int) -> str:
        sizes = self.rate, self.fft, self.hop, self.frames, self.frames_per_timestamp
        tokens = *self.languages.values(), *self.tasks.values(), *self.forced, self.no_timestamps
        tokens += (self.previous_start,)
        bins = self.fft // 2 + 1
        valid = {
            "sizes": min(sizes) > 0
            and self.hop <= self.fft <= self.frames * self.hop
            and max(self.rate, self.frames * self.fft) <= _MOST_SAMPLES,
            "filters": 0 < len(self.filters) <= _MOST_FILTERS
            and all(0 <= f.first <= bins - len(f.weights) for f in self.filters)
            and all(math.isfinite(weight) for f in self.filters for weight in f.weights),
            "temperatures": bool(self.temperatures)
            and all(0 <= temperature < math.inf for temperature in self.temperatures),
            "tokens": all(token is None or 0 <= token < vocabulary for token in tokens)
            and (self.latest_start or 0) >= 0,
        }
        return next((name for name in valid if not valid[name]), "")


def _token(known: dict[str, int], name: str, kind: str) -> int:
    if not known:
        raise InputError(f"this model offers no choice of {kind}")
    if name not in known:
        first_names = {token: each for each, token in reversed(known.items())}.values()
        raise InputError(
            f"the model has no {kind} {name!r}; it has {', '.join(sorted(first_names))}"
        )
    return known[name]
