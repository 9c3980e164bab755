"""Turns a text, or a pair of texts, into tokens that fit the file."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from tokenizers import Encoding, Tokenizer

from runtime_shim.generation.text import load_tokenizer
from runtime_shim.notes import InputNote
from serialization.errors import InputError


@dataclass(frozen=True)
class TextSteps:
    max_tokens: Annotated[int, Meta(gt=0)] | None = None
    """The checkpoint's limit. The file's own bound may be lower."""
    cut_side: Literal["left", "right"] = "right"
    pad_id: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    """None if padding changes the model's answer, so that only equal lengths share a batch."""
    unknown_id: int | None = None
    splits_special_tokens: bool = False
    """A special token's name in a text is read as plain text."""
    prompts: dict[str, str] = field(default_factory=dict)
    """Texts to put before the user's, by name."""
    default_prompt: str = ""
    cuts: bool | None = None
    """Whether the model's library cuts a text at `max_tokens`. None leaves that to the task."""
    keeps_empty_pair: bool = False
    """An empty second text still gets its separator, as in a CrossEncoder."""
    always_pads: bool = False
    """The model was trained on texts padded to `max_tokens` with `pad_id`, as SigLIP was."""


class TextEncoder:
    """
    Args:
        content: the tokenizer, in the JSON of the `tokenizers` library.
        bound: the most tokens that the file takes.
    """

    def __init__(self, content: bytes, steps: TextSteps, bound: int, origin: str) -> None:
        self._content, self._origin, self.steps = content, origin, steps
        self._limit = min(bound, steps.max_tokens or bound)
        self.tokenizer = self._load()

    def encode(self, texts: tuple[str, ...], name: str, truncation: bool | None) -> Encoding:
        """
        Args:
            name: what to call the text, or the pair, in a message.
            truncation: whether to cut a text that is too long, or else refuse it. With None, it is
                cut where the model's library cuts it.
        """
        whole = self._encode(self.tokenizer, texts)
        if not len(whole):
            raise InputError(f"{name} has no tokens")
        if len(whole) <= self._limit:
            return whole
        if self._limit < self.tokenizer.num_special_tokens_to_add(len(texts) > 1) + len(texts):
            raise InputError(f"{self._origin} takes {self._limit} tokens, too few for {name}")
        is_models = self._limit == self.steps.max_tokens
        whose = "the model's limit" if is_models else "this file's limit, which is set at export"
        if truncation is None and is_models and self.steps.cuts:
            message = f"{name} has {len(whole)} tokens, and is cut to {self._limit}, {whose}"
            warnings.warn(message, InputNote, stacklevel=2)
        elif not truncation:
            raise InputError(
                f"{name} has {len(whole)} tokens, and {self._origin} takes {self._limit}, {whose}; "
                "shorten it, or cut it with truncation=True or --truncation"
            )
        return self._encode(self._cutter, texts)

    def _encode(self, tokenizer: Tokenizer, texts: tuple[str, ...]) -> Encoding:
        try:
            return tokenizer.encode(texts[0], texts[1] if len(texts) > 1 else None)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{self._origin}: its tokenizer refuses the text: {error}") from None

    @cached_property
    def _cutter(self) -> Tokenizer:
        """A second tokenizer, since threads may share the first."""
        tokenizer = self._load()
        tokenizer.enable_truncation(self._limit, direction=self.steps.cut_side)
        return tokenizer

    def _load(self) -> Tokenizer:
        tokenizer = load_tokenizer(self._content, self._origin)
        tokenizer.encode_special_tokens = self.steps.splits_special_tokens
        return tokenizer


def token_inputs(encoding: Encoding) -> dict[str, np.ndarray]:
    columns = {
        "input_ids": encoding.ids,
        "attention_mask": encoding.attention_mask,
        "token_type_ids": encoding.type_ids,
    }
    return {name: np.array(values, np.int64) for name, values in columns.items()}


def read_texts(item: Any, name: str, keeps_empty_pair: bool = False) -> tuple[str, ...]:
    """One text or two, from a string, a pair of strings, or a dict of `text` and `text_pair`."""
    texts = item
    if isinstance(item, str):
        texts = (item,)
    elif isinstance(item, Mapping) and {"text"} <= item.keys() <= {"text", "text_pair"}:
        texts = (item["text"], *([] if item.get("text_pair") is None else [item["text_pair"]]))
    elif not (isinstance(item, tuple | list) and len(item) == 2):
        texts = (item,)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"{name} is a {type(item).__name__}; give a string or a pair of strings, or a list of "
            "those"
        )
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode; convert it to UTF-8") from None
    # As in transformers, an empty second text is no text.
    return tuple(texts) if keeps_empty_pair else (texts[0], *filter(None, texts[1:]))
