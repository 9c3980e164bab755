"""Holds a reply to a JSON schema, by ruling out each token that would break it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from runtime_shim.generation.decoder import shared_length
from serialization import InputError, UnsupportedError
from serialization.errors import first_line

# With free white space, a weak model may write nothing else until it runs out of tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise UnsupportedError(
            "a schema needs llguidance; install vkpte's [schema] extra"
        ) from None
    return llguidance


class SchemaMask:
    """For one reply."""

    def __init__(self, matcher: Any, prompt_tokens: int) -> None:
        self._matcher, self._prompt_tokens = matcher, prompt_tokens
        self._taken: list[int] = []

    def allowed(self, history: Sequence[int], vocabulary: int) -> np.ndarray:
        """Which tokens may follow. One call's history need not extend the last one's, as beams'."""
        matcher, written = self._matcher, list(history[self._prompt_tokens :])
        kept = shared_length(self._taken, written)
        matcher.rollback(len(self._taken) - kept)
        matcher.consume_tokens(written[kept:])
        self._taken, bits = written, np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise InputError(f"the reply cannot follow the schema: {_reason(matcher)}")
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)


class SchemaCompiler:
    """For one model. Its vocabulary is read when the first schema comes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._stop_tokens = tokenizer, vocabulary, stop_tokens

    def mask(self, schema: Any, prompt_tokens: int) -> SchemaMask:
        if not isinstance(schema, Mapping):
            raise InputError(f"a schema is a dict, not a {type(schema).__name__}")
        matchers = _llguidance().LLMatcher
        try:
            grammar = matchers.grammar_from_json_schema(json.dumps(dict(schema)), defaults=_LAYOUT)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema is not JSON: {first_line(error)}") from None
        if (matcher := matchers(self._tokens, grammar, log_level=0)).is_error():
            raise InputError(f"the schema cannot be used: {_reason(matcher)}")
        return SchemaMask(matcher, prompt_tokens)

    @cached_property
    def _tokens(self) -> Any:
        if not (stops := [token for token in self._stop_tokens if token < self._vocabulary]):
            raise UnsupportedError("a schema needs a model with a stop token, to end the JSON")
        size = max(self._vocabulary, max(self._tokenizer.get_vocab().values()) + 1)
        try:
            return _llguidance().LLTokenizer(
                self._tokenizer.to_str(), n_vocab=size, eos_token=stops
            )
        except ValueError as error:
            raise UnsupportedError(
                f"a schema needs each token's bytes, and llguidance cannot find those of this "
                f"tokenizer: {first_line(error)}"
            ) from None


def _reason(matcher: Any) -> str:
    return str(matcher.get_error()).strip().partition("\n")[0][:300]
