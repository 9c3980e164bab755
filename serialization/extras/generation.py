"""What a language model's file holds beside its weights, for export and runtime to agree on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from serialization.io.records import JsonRecord, from_json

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
RESPONSE_TEMPLATE = "response_template.json"
_NAMED_TEMPLATES = "chat_templates/"

MAX_BEAMS = 64

_Count = Annotated[int, Meta(ge=0)]
_Length = Annotated[int, Meta(gt=0)]
_Number = Annotated[float, Meta(ge=0, lt=1e30)]
_Factor = Annotated[float, Meta(gt=0, lt=1e30)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Word = Annotated[list[_Count], Meta(min_length=1)]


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


class CacheRules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the caller of `decode` must keep to. The defaults are those of plain attention."""

    pads: bool = True
    """Whether a call may repeat its last token, in the same position."""
    rewind: _Count | None = None
    """How far behind the furthest token a call may start, unless it starts at 0. None is any."""
    plain_length: _Count | None = None
    """Past this many tokens, keys depend on the text's length, which `decode` takes as `length`."""
    switches: bool = False
    """Whether they change only once, there, so that the text must then be fed again."""


@dataclass
class Settings(JsonRecord):
    """A field without a description means what it does in transformers' `GenerationConfig`."""

    VERSION = 2  # It added `cache` and `start_tokens`, which no reader may pass over.
    OLDEST_VERSION = 1
    NOUN = f"object {SETTINGS!r}"

    context: _Length
    """How many tokens the cache holds."""
    stop_tokens: list[_Count] = field(default_factory=list)
    temperature: _Number = 0.0
    """0 is greedy."""
    top_p: _Share = 1.0
    top_k: _Count = 0
    repetition_penalty: _Factor = 1.0
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The chat template's variables, such as `bos_token`."""
    top_h: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: _Share = 0.0
    typical_p: _Factor = 1.0
    epsilon_cutoff: _Number = 0.0
    eta_cutoff: _Number = 0.0
    encoder_repetition_penalty: _Factor = 1.0
    no_repeat_ngram_size: _Count = 0
    encoder_no_repeat_ngram_size: _Count = 0
    sequence_bias: list[tuple[_Word, Annotated[float, Meta(lt=1e30)]]] = field(default_factory=list)
    bad_words_ids: list[_Word] = field(default_factory=list)
    suppress_tokens: list[_Count] = field(default_factory=list)
    begin_suppress_tokens: list[_Count] = field(default_factory=list)
    max_length: _Length | None = None
    max_new_tokens: _Length | None = None
    min_length: _Count = 0
    min_new_tokens: _Count | None = None
    forced_bos_token_id: list[_Count] = field(default_factory=list)
    forced_eos_token_id: list[_Count] = field(default_factory=list)
    exponential_decay_length_penalty: tuple[_Number, _Number] | None = None
    remove_invalid_values: bool = False
    stop_strings: list[Annotated[str, Meta(min_length=1)]] = field(default_factory=list)
    max_time: _Number | None = None
    cache: CacheRules = field(default_factory=CacheRules)
    start_tokens: list[_Count] = field(default_factory=list)
    """What an encoder-decoder's decoder is given first. Other models have none."""
    num_beams: Annotated[int, Meta(gt=0, le=MAX_BEAMS)] = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    def content(self) -> dict[str, Any]:
        return super().content() | {"cache": msgspec.structs.asdict(self.cache)}


def is_valid(name: str, value: Any) -> bool:
    """Whether a field of `Settings` may hold this value, as JSON gives it."""
    try:
        from_json(Settings, {"context": 1, name: value}, name)
    except ValueError:
        return False
    return True
