"""What a language model's file holds beside its weights, for export and runtime to agree on."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from serialization.errors import FormatError, UnsupportedError

METHOD = "decode"
"""(input_ids [1, n], positions [n]) -> the last token's logits [1, vocabulary]."""

ENCODER = "encode"
"""In an encoder-decoder, (a text's ids, an image or a spectrogram) -> its count of positions. It
leaves their keys and values in the state that `decode` reads."""

RUNNER_METHOD = "forward"
"""The name of `decode` in a file for ExecuTorch's LLM runner."""

USES_CACHE = "use_kv_cache"
"""One of the methods that only such a file has."""

SETTINGS = "generation.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "chat_templates/"

_VERSIONS = 1, 2  # The second has cache rules or an encoder, which no reader may pass over.


def cached_method(methods: Collection[str]) -> str:
    """The name of the method that feeds the cache, in a file that has these."""
    return RUNNER_METHOD if USES_CACHE in methods and METHOD not in methods else METHOD


def template_object(name: str) -> str:
    """The object that holds the chat template of this name."""
    return CHAT_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}{name}.jinja"


def templates_in(objects: Iterable[str]) -> dict[str, str]:
    """The objects that are chat templates, by the templates' names."""
    names = {key: key.removeprefix(_NAMED_TEMPLATES).removesuffix(".jinja") for key in objects}
    names = {key: "default" if key == CHAT_TEMPLATE else name for key, name in names.items()}
    return {name: key for key, name in names.items() if template_object(name) == key}


@dataclass(frozen=True)
class CacheRules:
    """What the caller of `decode` must keep to. The defaults are those of plain attention."""

    pads: bool = True
    """Whether a call may repeat its last token, in the same position."""
    rewind: int | None = None
    """How far behind the furthest token a call may start, unless it starts at 0. None is any."""
    plain_length: int | None = None
    """Past this many tokens, keys depend on the text's length, which `decode` takes as `length`."""
    switches: bool = False
    """Whether they change only once, there, so that the text must then be fed again."""


@dataclass(frozen=True)
class Settings:
    """A field without a description means what it does in transformers' `GenerationConfig`."""

    context: int
    """How many tokens the cache holds."""
    stop_tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The chat template's variables, such as `bos_token`."""
    top_h: float | None = None
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: list[list[Any]] = field(default_factory=list)
    """Pairs of a list of ids and a number."""
    bad_words_ids: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: list[int] = field(default_factory=list)
    forced_eos_token_id: list[int] = field(default_factory=list)
    exponential_decay_length_penalty: list[float] | None = None
    remove_invalid_values: bool = False
    stop_strings: list[str] = field(default_factory=list)
    max_time: float | None = None
    cache: CacheRules = field(default_factory=CacheRules)
    start_tokens: list[int] = field(default_factory=list)
    """What an encoder-decoder's decoder is given first. Other models have none."""

    def to_bytes(self) -> bytes:
        fields = {"version": 2, **dataclasses.asdict(self)}
        if self.cache == CacheRules() and not self.start_tokens:
            fields["version"] = 1
            del fields["cache"], fields["start_tokens"]
        return json.dumps(fields, indent=1).encode()

    @classmethod
    def from_bytes(cls, content: bytes, origin: str) -> "Settings":
        where = f"{origin}: the object {SETTINGS!r}"
        try:
            found = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where} is not JSON: {error}") from None
        if not isinstance(found, dict) or "context" not in found:
            raise FormatError(f"{where} has no context length; export the model again")
        if (version := found.get("version")) not in _VERSIONS:
            raise UnsupportedError(f"{where} has version {version!r}; this vkpte reads 1 and 2")
        known = {name: value for name, value in found.items() if name in _VALID}
        for name, value in known.items():
            if not is_valid(name, value):
                raise FormatError(f"{where} has an invalid {name}: {value!r:.80}")
        known["cache"] = CacheRules(**known.get("cache", {}))
        return cls(**known)


def is_valid(name: str, value: Any) -> bool:
    """Whether a field of `Settings` may hold this value, as JSON gives it."""
    return _VALID[name](value)


_Check = Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_share(value: Any) -> bool:
    return _is_number(value) and value <= 1


def _is_bias(value: Any) -> bool:
    return type(value) in (int, float) and (_is_number(abs(value)) or value == -math.inf)


def _is_word(value: Any) -> bool:
    return _list_of(_is_count)(value) and len(value) > 0


def _list_of(check: _Check) -> _Check:
    return lambda v: isinstance(v, list) and all(map(check, v))


def _pair_of(first: _Check, second: _Check) -> _Check:
    return lambda v: isinstance(v, list) and len(v) == 2 and first(v[0]) and second(v[1])


def _optional(check: _Check) -> _Check:
    return lambda v: v is None or check(v)


def _is_flag(value: Any) -> bool:
    return type(value) is bool


_RULES: dict[str, _Check] = {
    "pads": _is_flag,
    "rewind": _optional(_is_count),
    "plain_length": _optional(_is_count),
    "switches": _is_flag,
}

_VALID: dict[str, _Check] = {
    "cache": lambda v: isinstance(v, dict) and all(n in _RULES and _RULES[n](v[n]) for n in v),
    "context": lambda v: _is_count(v) and v > 0,
    "start_tokens": _list_of(_is_count),
    "stop_tokens": _list_of(_is_count),
    "temperature": _is_number,
    "top_p": _is_share,
    "top_k": _is_count,
    "repetition_penalty": _is_positive,
    "special_tokens": lambda v: isinstance(v, dict) and all(type(t) is str for t in v.values()),
    "top_h": _optional(lambda v: _is_share(v) and v > 0),
    "min_p": _is_share,
    "typical_p": _is_positive,
    "epsilon_cutoff": _is_number,
    "eta_cutoff": _is_number,
    "encoder_repetition_penalty": _is_positive,
    "no_repeat_ngram_size": _is_count,
    "encoder_no_repeat_ngram_size": _is_count,
    "sequence_bias": _list_of(_pair_of(_is_word, _is_bias)),
    "bad_words_ids": _list_of(_is_word),
    "suppress_tokens": _list_of(_is_count),
    "begin_suppress_tokens": _list_of(_is_count),
    "max_length": _optional(lambda v: _is_count(v) and v > 0),
    "max_new_tokens": _optional(lambda v: _is_count(v) and v > 0),
    "min_length": _is_count,
    "min_new_tokens": _optional(_is_count),
    "forced_bos_token_id": _list_of(_is_count),
    "forced_eos_token_id": _list_of(_is_count),
    "exponential_decay_length_penalty": _optional(_pair_of(_is_number, _is_number)),
    "remove_invalid_values": _is_flag,
    "stop_strings": _list_of(lambda v: type(v) is str and v != ""),
    "max_time": _optional(_is_number),
}
