"""One reply, made a token at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from runtime_shim.generation.sampling import Distribution, Sampler
from runtime_shim.generation.stream import StopFilter, TextStream, ends_a_stop_string
from runtime_shim.generation.text import hidden_tokens
from serialization.extras.generation import Settings

Predict = Callable[[Sequence[int]], tuple[np.ndarray | Distribution, int]]
"""Gives what the sampler needs to follow some ids, and how many of those ids were cached."""


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """The new ids, with the stop token if one came."""
    stop: str
    """Why it ended: "end" (a stop token), "max_tokens", "context" (the cache is full),
    "stop_string", or the "max_time" of the model's settings."""
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens the cache already held."""
    prefill_seconds: float
    """The time until the first new token. It includes the encoder, if there is one, and in the
    first call the loading of the weights."""
    decode_seconds: float
    """The time from the first new token to the last."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    before: list[int]
    """The ids whose text the reply continues."""
    source: np.ndarray | None = None
    """The encoder's input, if there is an encoder."""

    @property
    def source_tokens(self) -> list[int] | None:
        if self.source is None:
            return None
        return self.source.ravel().tolist() if self.source.dtype.kind == "i" else []


class Reply(Iterator[str]):
    """The pieces of a reply's text. Each is computed when it is asked for."""

    completion: Completion | None = None
    """Set once the last piece has been taken."""

    def __init__(
        self,
        request: Request,
        predict: Predict,
        sampler: Sampler,
        max_tokens: int,
        stop: Sequence[str],
        settings: Settings,
        tokenizer: Tokenizer,
    ) -> None:
        self._request, self._settings, self._tokenizer = request, settings, tokenizer
        self._sampler, self._max_tokens, self._stop = sampler, max_tokens, stop
        self._pieces = filter(None, self._write(predict))

    def __next__(self) -> str:
        return next(self._pieces)

    def _write(self, predict: Predict) -> Iterator[str]:
        request, history = self._request, list(self._request.prompt)
        hidden = hidden_tokens(self._tokenizer, self._settings)
        stream, stops = TextStream(self._tokenizer, request.before, hidden), StopFilter(self._stop)
        started, pieces = time.perf_counter(), []
        logits, cached = predict(history)
        prefilled = time.perf_counter()
        while True:
            history.append(token := self._sampler.choose(logits, history))
            if token not in self._settings.stop_tokens:
                pieces.append(stops.push(stream.push(token)))
                yield pieces[-1]
            if stop := "stop_string" if stops.stopped else self._reason(history, started):
                break
            logits, _ = predict(history)
        pieces.append(stops.push(stream.flush()) + stops.flush())
        self.completion = Completion(
            text="".join(pieces),
            tokens=history[len(request.prompt) :],
            stop=stop,
            prompt_tokens=len(request.prompt) + len(request.source_tokens or ()),
            cached_tokens=cached,
            prefill_seconds=prefilled - started,
            decode_seconds=time.perf_counter() - prefilled,
        )
        yield pieces[-1]

    def _reason(self, history: list[int], started: float) -> str:
        """Why the reply ends here, or nothing."""
        settings, request = self._settings, self._request
        if history[-1] in settings.stop_tokens:
            return "end"
        if ends_a_stop_string(self._tokenizer, history, settings.stop_strings):
            return "stop_string"
        if len(history) - len(request.prompt) == self._max_tokens:
            return "max_tokens"
        if len(history) > settings.context:
            return "context"
        is_late = (
            settings.max_time is not None and time.perf_counter() - started > settings.max_time
        )
        return "max_time" if is_late else ""
