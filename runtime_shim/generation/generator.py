"""`Generator`: a prompt in, text out."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.messages import Messages
from runtime_shim.generation.reply import Completion, Reply, Request
from runtime_shim.generation.sampling import LogitsProcessor, Sampler, check_sampling
from runtime_shim.generation.text import Codec
from runtime_shim.program import load
from serialization import InputError
from serialization.model import Source

__all__ = ["MAX_TOKENS", "Completion", "Generator"]

MAX_TOKENS = 256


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
        self._lock = threading.RLock()
        self._last_request: Request | None = None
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
        stop: str | Sequence[str] = (),
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Answer a user's message, or a conversation of {"role": ..., "content": ...} dicts.

        Args:
            raw: continue the string as it is. A model with no chat template always does.
            temperature: 0 is greedy. This, `top_p`, `top_k`, `min_p` and `repetition_penalty`
                default to the model's own settings.
            seed: makes sampling repeatable.
            on_text: called with each piece of text as soon as it is known.
            stop: the reply ends before the first of these strings.
            logits_processor: called with the ids so far and the next one's logits, after the
                penalties and before sampling. It changes them in place, or returns others.
            chat_template_kwargs: the template's own variables, such as `tools`.
        """
        with self._lock:
            reply = self.stream(
                prompt,
                raw=raw,
                max_tokens=max_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
                stop=stop,
                top_k=top_k,
                min_p=min_p,
                repetition_penalty=repetition_penalty,
                logits_processor=logits_processor,
                chat_template_kwargs=chat_template_kwargs,
            )
            for piece in reply:
                if on_text:
                    on_text(piece)
        assert reply.completion
        return reply.completion

    def stream(
        self,
        prompt: str | Messages,
        *,
        raw: bool = False,
        max_tokens: int = MAX_TOKENS,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Like `generate`, as an iterator over the text. Bad input is refused at once.

        It may be dropped at any point. Other calls may come between its pieces, at the cost of
        computing its text again.
        """
        if not isinstance(max_tokens, Integral) or max_tokens < 1:
            raise InputError(f"max_tokens is {max_tokens!r}; give a positive whole number")
        others = {"top_k": top_k, "min_p": min_p, "repetition_penalty": repetition_penalty}
        check_sampling(temperature, top_p, seed, **others)
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise InputError(f"stop is {stop!r}; give a string or a list of them, with none empty")
        if logits_processor is not None and not callable(logits_processor):
            raise InputError("the logits_processor must be a function of the ids and the logits")
        with self._lock:
            ids, before = self._encode(prompt, raw, chat_template_kwargs)
        self._check(ids)
        settings = self._decoder.settings
        sampler = Sampler(
            settings, temperature, top_p, seed, ids, max_tokens, logits_processor, **others
        )
        request = Request(ids, before, max_tokens, stops, sampler)
        return Reply(request, partial(self._predict, request), settings, self._codec.tokenizer)

    def close(self) -> None:
        self._codec.close()
        self.program.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(
        self, prompt: str | Messages, raw: bool, variables: Mapping[str, Any] | None
    ) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those of them whose text the reply continues."""
        if isinstance(prompt, str) and (raw or not self._codec.has_template):
            if variables:
                raise InputError("template variables need a chat template, and no raw prompt")
            return (ids := self._codec.encode(prompt)), ids
        if raw:
            raise InputError(f"a raw prompt must be a string, not a {type(prompt).__name__}")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._codec.encode_chat(turns, variables or {}), []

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

    def _predict(self, request: Request, ids: Sequence[int]) -> tuple[np.ndarray, int]:
        with self._lock:
            follows = self._last_request is request
            self._last_request = None
            cached = len(ids) - 1 if follows else self._decoder.rewind(ids)
            logits = self._decoder.feed(ids[cached:])
            self._last_request = request
            return logits, cached
