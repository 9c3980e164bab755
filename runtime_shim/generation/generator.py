"""`Generator`: a prompt in, text out."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from runtime_shim.generation.adapters import read_adapter, room_in
from runtime_shim.generation.conversation import Conversation
from runtime_shim.generation.decoder import CHECKED, Decoder
from runtime_shim.generation.drafts import Drafter, DraftModel
from runtime_shim.generation.messages import Messages
from runtime_shim.generation.pool import DecoderPool
from runtime_shim.generation.predictor import Predictor, Request
from runtime_shim.generation.reply import Completion, Reply, ReplyWriter
from runtime_shim.generation.responses import ResponseReader, ResponseTemplate
from runtime_shim.generation.sampling import LogitsProcessor, Sampler, check_sampling
from runtime_shim.generation.saved_cache import load_cache
from runtime_shim.generation.schemas import SchemaCompiler
from runtime_shim.generation.text import Codec
from runtime_shim.player.memory_limit import MemoryLimit
from runtime_shim.program import Progress, load
from serialization import InputError
from serialization.extras.generation import ENCODER, RESPONSE_TEMPLATE, Settings
from serialization.model import Source

__all__ = ["Completion", "EncoderInput", "Generator"]

_MAX_TOKENS = 256
_Adapter = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class EncoderInput:
    """A prompt for an encoder-decoder, as the array that its encoder takes."""

    array: np.ndarray
    start: Sequence[int] = ()
    """The decoder's first tokens, if not the model's usual one."""


class Generator:
    """A language model from `vkpte export`. The arguments are those of `runtime_shim.load`.

    Calls are independent, but one whose prompt starts as the last call's text did computes only
    the rest. Threads may share a generator, and take turns.

    Args:
        draft: True guesses tokens from the text so far, and checks several in one call. A small
            model's file guesses too, and False turns guessing off. The replies are the same.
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
        memory_limit: MemoryLimit = "auto",
        exact: bool = False,
        draft: Source | bool = True,
    ) -> None:
        shared: dict[str, Any] = {
            "device": device,
            "verify": verify,
            "max_submit_ms": max_submit_ms,
        }
        limits: dict[str, Any] = {"memory_budget": memory_budget, "memory_limit": memory_limit}
        self.program = load(source, data=data, exact=exact, **shared, **limits)
        self._drafts = draft is not False
        self._small: Generator | None = None
        self._draft_model: DraftModel | None = None
        self.origin = str(source) if isinstance(source, str | os.PathLike) else "the program"
        self._lock = threading.RLock()
        self._adapter: _Adapter = {}
        """The adapter for new replies. A stream keeps the one that it began with."""
        self._bound: _Adapter = self._adapter
        try:
            self._decoder = Decoder(self.program, self.origin)
            objects, vision = self.program.objects, self._decoder.vision
            self._codec = Codec(objects, self._decoder.settings, self.origin, vision)
            self._responses = None
            if stored := self.program.objects.get(RESPONSE_TEMPLATE):
                self._responses = ResponseTemplate(stored, self._codec.tokenizer, self.origin)
            if not isinstance(draft, bool):
                self._small = Generator(draft, draft=False, **shared)
                self._draft_model = self._small._drafting_for(self)
        except BaseException:
            if self._small:
                self._small.close()
            self.program.close()
            raise
        self._pool = DecoderPool(self._decoder)
        stops = self.settings.stop_tokens
        self._schemas = SchemaCompiler(self._codec.tokenizer, self.vocabulary, stops)

    @property
    def context(self) -> int:
        """How many tokens the cache holds."""
        return self._decoder.settings.context

    @property
    def vocabulary(self) -> int:
        """How many tokens the model has."""
        return self._decoder.vocabulary

    @property
    def settings(self) -> Settings:
        """The model's own generation settings."""
        return self._decoder.settings

    @property
    def has_chat_template(self) -> bool:
        """Without one, every prompt is raw."""
        return self._codec.has_template

    @property
    def takes_images(self) -> bool:
        """Whether a message may have parts such as {"type": "image", "image": "cat.jpg"}."""
        return self._decoder.vision is not None

    @property
    def max_prompt_characters(self) -> int:
        """A longer prompt is refused before it is tokenised."""
        return self._codec.max_characters

    def prepack(self, progress: Progress | None = None) -> None:
        """Load the weights now, instead of during the first reply."""
        with self._lock:
            self._decoder.prepack(progress)

    def generate(
        self,
        prompt: str | Messages | EncoderInput,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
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
        num_beams: int | None = None,
        length_penalty: float | None = None,
        early_stopping: bool | str | None = None,
        schema: Mapping[str, Any] | None = None,
        conversation: Conversation | None = None,
    ) -> Completion:
        """Answer a user's message, or a conversation of {"role": ..., "content": ...} dicts.

        An encoder-decoder takes a text or an `EncoderInput`, which its encoder reads once.

        Args:
            raw: continue the string as it is. A model with no chat template always does.
            max_tokens: by default the model's own `max_new_tokens` or `max_length`, and 256 if
                it has neither.
            temperature: 0 is greedy. This, `top_p`, `top_k`, `min_p` and `repetition_penalty`
                default to the model's own settings.
            seed: makes sampling repeatable.
            on_text: called with each piece of text as soon as it is known.
            stop: the reply ends before the first of these strings.
            logits_processor: called with the ids so far and the next one's logits, after the
                penalties and before sampling. It changes them in place, or returns others.
            chat_template_kwargs: the template's own variables, such as `tools`.
                `chat_template` chooses among the model's named templates.
            num_beams: above 1, search for the likeliest reply, whose text then comes at the end.
                This, `length_penalty` and `early_stopping` default to the model's own settings.
            schema: a JSON schema. The text then meets it, unless a limit cuts the reply short.
            conversation: whose cache to use.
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
                num_beams=num_beams,
                length_penalty=length_penalty,
                early_stopping=early_stopping,
                schema=schema,
                conversation=conversation,
            )
            with contextlib.closing(reply):
                for piece in reply:
                    if on_text:
                        on_text(piece)
        assert reply.completion
        return reply.completion

    def stream(
        self,
        prompt: str | Messages | EncoderInput,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        logits_processor: LogitsProcessor | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        early_stopping: bool | str | None = None,
        schema: Mapping[str, Any] | None = None,
        conversation: Conversation | None = None,
    ) -> Reply:
        """Like `generate`, as an iterator over the text. Bad input is refused at once.

        It may be dropped at any point. Other calls may come between its pieces: each stream that
        is under way has a cache of its own.
        """
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
            raise InputError(f"max_tokens is {max_tokens!r}; give a positive whole number")
        others: dict[str, Any] = {
            "top_k": top_k,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "num_beams": num_beams,
            "length_penalty": length_penalty,
            "early_stopping": early_stopping,
        }
        check_sampling(temperature, top_p, seed, **others)
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise InputError(f"stop is {stop!r}; give a string or a list of them, with none empty")
        if logits_processor is not None and not callable(logits_processor):
            raise InputError("the logits_processor must be a function of the ids and the logits")
        if conversation is not None and getattr(conversation, "generator", None) is not self:
            raise InputError("the conversation is not one of this generator's")
        request = self._request(prompt, raw, chat_template_kwargs)
        if max_tokens is None:
            max_tokens = self._default_limit(len(request.prompt))
        options = request.prompt, max_tokens, logits_processor, request.source_tokens
        mask = None if schema is None else self._schemas.mask(schema, len(request.prompt))
        sampler = Sampler(self.settings, temperature, top_p, seed, *options, mask, **others)
        hold = partial(self._hold, self._adapter)
        predictor = Predictor(request, conversation or self._pool, hold, self._drafter())
        reader = None
        if self._responses and not request.before and schema is None:
            tools = (chat_template_kwargs or {}).get("tools")
            reader = ResponseReader(self._responses, request.prompt, tools, stops)
        text = self._codec.tokenizer, self.vocabulary, reader
        return Reply(ReplyWriter(predictor, sampler, max_tokens, stops, *text))

    def conversation(self, path: str | os.PathLike[str] | None = None) -> Conversation:
        """A cache of its own, which is empty, or the one that `Conversation.save` wrote to `path`.

        A saved one is refused if it is damaged, or from another model or adapter.
        """
        with self._hold(self._adapter):
            decoder = self._decoder.fork()
            try:
                if path is not None:
                    load_cache(decoder, path)
            except BaseException:
                decoder.close()
                raise
        return Conversation(self, decoder, self._lock)

    def logits(self, prompt: str | Messages | EncoderInput, *, raw: bool = False) -> np.ndarray:
        """The model's own logits for the first token of a reply."""
        request = self._request(prompt, raw, None)
        hold = partial(self._hold, self._adapter)
        with contextlib.closing(Predictor(request, self._pool, hold)) as predictor:
            return np.asarray(predictor.predict(request.prompt))

    def set_adapter(self, folder: str | os.PathLike[str] | None) -> None:
        """Use the LoRA adapter that PEFT saved in a folder, or with None, the base model alone.

        The file must have been exported with a LoRA rank. If this fails, nothing has changed.
        It waits for another thread's `generate`, and a stream that has begun keeps its adapter.
        """
        room = room_in(self.program.replaceable)
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"an adapter is a folder or None, not a {type(folder).__name__}")
        if folder is not None and not room:
            raise InputError(
                f"{self.origin} has no room for an adapter; export it with --lora-rank"
            )
        objects = self.program.objects
        weights = {} if folder is None else read_adapter(Path(folder), room, objects)
        with self._lock:
            self._bind(weights)
            self._adapter = weights

    def text_of(self, tokens: Sequence[int]) -> str:
        """Their text, as a reply has it."""
        return self._codec.decode(tokens)

    def close(self) -> None:
        self._codec.close()
        if self._small:
            self._small.close()
        self.program.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drafter(self) -> Drafter | None:
        with self.program.internals(keeps_state=True) as internals:
            if not (self._drafts and internals.engine):
                return None
            return Drafter(internals.engine.player.limits.gpu, self.vocabulary, self._draft_model)

    def _drafting_for(self, large: "Generator") -> DraftModel:
        if self._codec.tokenizer.get_vocab() != large._codec.tokenizer.get_vocab():
            raise InputError(f"the draft {self.origin} has other tokens than {large.origin}")
        rewind = self.settings.cache.rewind
        if (rewind is not None and rewind < CHECKED) or not large._decoder.draft_room(0):
            raise InputError(
                f"{self.origin} cannot draft for {large.origin}: both must be able to take tokens "
                "back, which rules out encoders, recurrent state and files for the C++ runtime"
            )
        return DraftModel(self._pool, self._decoder.weight_bytes / large._decoder.weight_bytes)

    @contextlib.contextmanager
    def _hold(self, adapter: _Adapter) -> Iterator[None]:
        with self._lock:
            if adapter is not self._bound:
                self._bind(adapter)
            yield

    def _bind(self, adapter: _Adapter) -> None:
        self.program.bind({**dict.fromkeys(room_in(self.program.replaceable)), **adapter})
        self._bound = adapter

    def _default_limit(self, prompt_tokens: int) -> int:
        settings = self.settings
        if settings.max_new_tokens or not settings.max_length:
            return settings.max_new_tokens or _MAX_TOKENS
        if prompt_tokens >= settings.max_length:
            raise InputError(
                f"the prompt has {prompt_tokens} tokens, and the max_length of the model's "
                f"generation settings is {settings.max_length}; give max_tokens or --max-tokens"
            )
        return settings.max_length - prompt_tokens

    def _request(self, prompt: Any, raw: bool, variables: Mapping[str, Any] | None) -> Request:
        with self._lock:
            if self.settings.start_tokens:
                request = self._for_encoder(prompt, variables)
            else:
                request = self._for_decoder(prompt, raw, variables)
        self._check(request.prompt)
        return request

    def _for_encoder(self, prompt: Any, variables: Mapping[str, Any] | None) -> Request:
        start, spec = self.settings.start_tokens, self.program.methods[ENCODER].inputs[0]
        if variables:
            raise InputError(f"{self.origin} has no chat template, and so no template variables")
        if isinstance(prompt, EncoderInput):
            source, start = np.array(prompt.array), list(map(int, prompt.start)) or start
        elif spec.name != "input_ids":
            raise InputError(f"{self.origin} reads {spec.name}, and not text")
        elif not isinstance(prompt, str):
            raise InputError(f"{self.origin} is an encoder-decoder; give the prompt as a string")
        else:
            self._check(ids := self._codec.encode(prompt))
            source = np.array([ids], np.int64)
        return Request(start, [], source)

    def _for_decoder(self, prompt: Any, raw: bool, variables: Mapping[str, Any] | None) -> Request:
        if isinstance(prompt, EncoderInput):
            raise InputError(f"{self.origin} has no encoder; give it text")
        if isinstance(prompt, str) and (raw or not self._codec.has_template):
            if variables:
                raise InputError("template variables need a chat template, and no raw prompt")
            return Request(ids := self._codec.encode(prompt), ids)
        if raw:
            raise InputError(f"a raw prompt must be a string, not a {type(prompt).__name__}")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return Request(self._codec.encode_chat(turns, variables or {}), [])

    def _check(self, ids: list[int]) -> None:
        if not ids:
            raise InputError("the prompt is empty; give some text to continue")
        if len(ids) > self.context:
            raise InputError(
                f"the context is full: the prompt has {len(ids)} tokens, and {self.origin} holds "
                f"{self.context}; shorten it, or export with a larger --max-context"
            )
        if max(ids) >= self._decoder.vocabulary:
            raise InputError(
                f"{self.origin}: the tokenizer gave the id {max(ids)}, but the model has "
                f"{self._decoder.vocabulary} tokens; export it with its own tokenizer"
            )
