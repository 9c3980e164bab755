"""`Generator`: a prompt in, text out."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral

from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.sampling import Sampler, check_sampling
from runtime_shim.generation.stream import TextStream, ends_a_stop_string
from runtime_shim.generation.text import Codec, Messages
from runtime_shim.program import load
from serialization import InputError
from serialization.model import Source

MAX_TOKENS = 256


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    """The new ids, with the stop token if one came."""
    stop: str
    """Why it ended: "end" (a stop token), "max_tokens" or "context" (the cache is full); or, if
    the model's settings have them, "stop_string" or "max_time"."""
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens the cache already held."""
    prefill_seconds: float
    """The time until the first new token. In the first call, it includes loading the weights."""
    decode_seconds: float
    """The time from the first new token to the last."""


class Generator:
    """A language model from `vkpte export`. The arguments are those of `runtime_shim.load`.

    Calls are independent, but one whose prompt starts as the last call's text did computes only
    the rest. Threads may share a generator, and take turns.
    """

    def __init__(
        self,
        source: Source,
        *,
        data: Source | Iterable[Source] = (),
        device: int | str | None = None,
        verify: bool = True,
        memory_budget: int | None = None,
        max_submit_ms: int | None = None,
    ) -> None:
        self.program = load(
            source,
            data=data,
            device=device,
            verify=verify,
            memory_budget=memory_budget,
            max_submit_ms=max_submit_ms,
        )
        self._origin = str(source) if isinstance(source, str | os.PathLike) else "the program"
        self._lock = threading.Lock()
        try:
            self._decoder = Decoder(self.program, self._origin)
            self._codec = Codec(self.program.objects, self._decoder.settings, self._origin)
        except BaseException:
            self.program.close()
            raise

    @property
    def context(self) -> int:
        """How many tokens the cache holds."""
        return self._decoder.settings.context

    @property
    def max_prompt_characters(self) -> int:
        """A longer prompt is refused before it is tokenised."""
        return self._codec.max_characters

    def generate(
        self,
        prompt: str | Messages,
        *,
        raw: bool = False,
        max_tokens: int = MAX_TOKENS,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> Completion:
        """Answer a user's message, or a conversation of {"role": ..., "content": ...} dicts.

        Args:
            raw: continue the string as it is. A model with no chat template always does.
            temperature: 0 is greedy. This and `top_p` default to the model's own settings.
            seed: makes sampling repeatable.
            on_text: called with each piece of text as soon as it is known.
        """
        if not isinstance(max_tokens, Integral) or max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens!r}; give a positive whole number")
        check_sampling(temperature, top_p, seed)
        with self._lock:
            if isinstance(prompt, str) and (raw or not self._codec.has_template):
                ids = before = self._codec.encode(prompt)
            elif raw:
                raise InputError(f"a raw prompt must be a string, not a {type(prompt).__name__}")
            else:
                turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                ids, before = self._codec.encode_chat(turns), []
            self._check(ids)
            sampler = Sampler(self._decoder.settings, temperature, top_p, seed, ids, max_tokens)
            stream = TextStream(self._codec.tokenizer, before)
            return self._continue(ids, max_tokens, sampler, stream, on_text)

    def close(self) -> None:
        self._codec.close()
        self.program.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, ids: list[int]) -> None:
        if not ids:
            raise InputError("the prompt is empty; give some text to continue")
        if len(ids) > self.context:
            raise InputError(
                f"the context is full: the prompt has {len(ids)} tokens, and {self._origin} holds "
                f"{self.context}; shorten it, or export with a larger --max-context"
            )
        if max(ids) >= self._decoder.vocabulary:
            raise InputError(
                f"{self._origin}: the tokenizer gave the id {max(ids)}, but the model has "
                f"{self._decoder.vocabulary} tokens; export it with its own tokenizer"
            )

    def _continue(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        stream: TextStream,
        on_text: Callable[[str], object] | None,
    ) -> Completion:
        decoder, settings, pieces = self._decoder, self._decoder.settings, []

        def emit(piece: str) -> None:
            pieces.append(piece)
            if piece and on_text:
                on_text(piece)

        started = time.perf_counter()
        cached = decoder.rewind(prompt)
        history, stop = list(prompt), ""
        logits = decoder.feed(prompt[cached:])
        prefilled = time.perf_counter()
        while not stop:
            history.append(token := sampler.choose(logits, history))
            if token in settings.stop_tokens:
                stop = "end"
                break
            emit(stream.push(token))
            if ends_a_stop_string(self._codec.tokenizer, history, settings.stop_strings):
                stop = "stop_string"
            elif len(history) - len(prompt) == max_tokens:
                stop = "max_tokens"
            elif len(history) > self.context:
                stop = "context"
            elif (
                settings.max_time is not None and time.perf_counter() - started > settings.max_time
            ):
                stop = "max_time"
            else:
                logits = decoder.feed([token])
        emit(stream.flush())
        return Completion(
            text="".join(pieces),
            tokens=history[len(prompt) :],
            stop=stop,
            prompt_tokens=len(prompt),
            cached_tokens=cached,
            prefill_seconds=prefilled - started,
            decode_seconds=time.perf_counter() - prefilled,
        )
