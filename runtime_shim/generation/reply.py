"""One reply, made a token at a time."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from runtime_shim.generation.beams import search
from runtime_shim.generation.predictor import Predictor
from runtime_shim.generation.responses import ReplyParts, ResponseReader
from runtime_shim.generation.sampling import Sampler
from runtime_shim.generation.stream import StopFilter, TextStream, ends_a_stop_string
from runtime_shim.generation.text import hidden_tokens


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
    content: str = ""
    """The text without its reasoning and tool calls, if the model says how to find those."""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each like {"type": "function", "function": {"name": ..., "arguments": {...}}}."""
    parse_error: str = ""
    """Why the text could not be taken apart, as when a tool call is cut short."""


@dataclass(frozen=True)
class ReplyWriter:
    """All that makes one reply."""

    predictor: Predictor
    sampler: Sampler
    max_tokens: int
    stop: Sequence[str]
    tokenizer: Tokenizer
    vocabulary: int
    reader: ResponseReader | None

    def pieces(self) -> Generator[tuple[str, Completion | None], None, None]:
        """The last one comes with the completion."""
        predictor, request, settings = self.predictor, self.predictor.request, self.sampler.settings
        hidden = hidden_tokens(self.tokenizer, settings)
        stream, stops = TextStream(self.tokenizer, request.before, hidden), StopFilter(self.stop)
        started, pieces, tokens = time.perf_counter(), [], []
        steps = self._searched if settings.num_beams > 1 else self._sampled
        try:
            for token, stop in steps(started):
                tokens.append(token)
                if self.reader:
                    self.reader.push(token)
                if token not in settings.stop_tokens:
                    pieces.append(stops.push(stream.push(token)))
                    yield pieces[-1], None
                if stop := "stop_string" if stops.stopped else stop:
                    break
        finally:
            predictor.close()
        pieces.append(stops.push(stream.flush()) + stops.flush())
        prefilled = predictor.prefilled_at or started
        parts = self.parts(text := "".join(pieces), is_whole=True)
        completion = Completion(
            text=text,
            tokens=tokens,
            stop=stop,
            prompt_tokens=len(request.prompt) + len(request.source_tokens or ()),
            cached_tokens=predictor.cached,
            prefill_seconds=prefilled - started,
            decode_seconds=time.perf_counter() - prefilled,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=list(parts.tool_calls),
            parse_error=parts.parse_error,
        )
        yield pieces[-1], completion

    def parts(self, text: str, is_whole: bool) -> ReplyParts:
        return self.reader.parts(text, is_whole) if self.reader else ReplyParts(text)

    def _sampled(self, started: float) -> Iterator[tuple[int, str]]:
        """Each token, with why the reply ends at it, or nothing."""
        history, sampler = list(self.predictor.request.prompt), self.sampler
        while True:
            found = self.predictor.predict(history, sampler.shortlist(history, self.vocabulary))
            history.append(sampler.choose(found, history))
            yield history[-1], self._reason(started, history)

    def _searched(self, started: float) -> Iterator[tuple[int, str]]:
        """No token is known until the search has ended."""
        predictor, prompt = self.predictor, self.predictor.request.prompt
        reason = partial(self._reason, started, strings=self.stop)
        with predictor.turn() as (decoder, _):
            logits = predictor.predict(prompt)
            best = search(decoder, prompt, logits, self.sampler, reason, self.max_tokens)
        *tokens, last = best.ids[len(prompt) :]
        yield from ((token, "") for token in tokens)
        yield last, best.stop

    def _reason(self, started: float, history: list[int], strings: Sequence[str] = ()) -> str:
        """Why the reply ends here, or nothing. `strings` end it if they lie within it."""
        settings, written = self.sampler.settings, len(history) - len(self.predictor.request.prompt)
        if history[-1] in settings.stop_tokens:
            return "end"
        if ends_a_stop_string(self.tokenizer, history, settings.stop_strings) or (
            strings and ends_a_stop_string(self.tokenizer, history[-written:], strings)
        ):
            return "stop_string"
        if written == self.max_tokens:
            return "max_tokens"
        if len(history) > settings.context:
            return "context"
        is_late = (
            settings.max_time is not None and time.perf_counter() - started > settings.max_time
        )
        return "max_time" if is_late else ""


class Reply(Iterator[str]):
    """The pieces of a reply's text. Each is computed when it is asked for."""

    completion: Completion | None = None
    """Set once the last piece has been taken."""

    def __init__(self, writer: ReplyWriter) -> None:
        self._writer, self._pieces, self._text = writer, writer.pieces(), ""

    def __next__(self) -> str:
        while True:
            piece, self.completion = next(self._pieces)
            if piece:
                self._text += piece
                return piece

    @property
    def content(self) -> str:
        """As in `Completion`, so far. Text that may yet turn out to be a marker is held back."""
        return self._parts().content

    @property
    def reasoning(self) -> str:
        """As in `Completion`, so far."""
        return self._parts().reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Empty until the reply has ended."""
        return self.completion.tool_calls if self.completion else []

    def _parts(self) -> Completion | ReplyParts:
        return self.completion or self._writer.parts(self._text, is_whole=False)

    def close(self) -> None:
        """End it early, and leave its cache to other replies. Dropping it does the same."""
        self._pieces.close()
