"""What a language model's file holds beside its weights, for export and runtime to agree on."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from serialization.errors import FormatError, UnsupportedError

METHOD = "decode"
"""(input_ids [1, n], positions [n]) -> the last token's logits [1, vocabulary]."""

SETTINGS = "generation.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"

_VERSION = 1


@dataclass(frozen=True)
class Settings:
    context: int
    """How many tokens the cache holds."""
    stop_tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The chat template's variables, such as `bos_token`."""

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=1).encode()

    @classmethod
    def from_bytes(cls, content: bytes, origin: str) -> "Settings":
        where = f"{origin}: the object {SETTINGS!r}"
        try:
            found = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where} is not JSON: {error}") from None
        if not isinstance(found, dict) or "context" not in found:
            raise FormatError(f"{where} has no context length; export the model again")
        if (version := found.get("version")) != _VERSION:
            raise UnsupportedError(f"{where} has version {version!r}; this vkpte reads {_VERSION}")
        known = {name: value for name, value in found.items() if name in _VALID}
        for name, value in known.items():
            if not _VALID[name](value):
                raise FormatError(f"{where} has an invalid {name}: {value!r}")
        return cls(**known)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


_VALID = {
    "context": lambda v: _is_count(v) and v > 0,
    "stop_tokens": lambda v: isinstance(v, list) and all(map(_is_count, v)),
    "temperature": _is_number,
    "top_p": lambda v: _is_number(v) and 0 < v <= 1,
    "top_k": _is_count,
    "repetition_penalty": lambda v: _is_number(v) and v > 0,
    "special_tokens": lambda v: isinstance(v, dict) and all(type(t) is str for t in v.values()),
}
