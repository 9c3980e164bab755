"""Writes a decoder's cache to a file, and reads it back."""

import contextlib
import hashlib
import os
from typing import Any

from runtime_shim.generation.decoder import CachedText, Decoder
from runtime_shim.generation.vision import tiles_in, with_tiles
from runtime_shim.internals import Internals
from serialization import ByteRange, FormatError, InputError, UnsupportedError
from serialization.extras.conversation import (
    SavedConversation,
    read_conversation,
    write_conversation,
)
from serialization.io.atomic import atomic_write
from serialization.io.byte_range import StrPath
from serialization.model import Model


def save_cache(decoder: Decoder, path: StrPath) -> None:
    _check_path(path)
    with decoder.internals() as internals, atomic_write(path) as file:
        text, count = decoder.text, len(decoder.text.tokens)
        sizes = _sizes(internals, count)
        record = SavedConversation(
            _identity(internals.model),
            text.weights,
            text.source * bool(count),
            list(map(int, text.tokens)),
            text.furthest,
            sizes,
            tiles_in(text.tokens),
        )
        assert internals.engine
        sets = internals.engine.state_sets
        write_conversation(file, record, (p for name in sizes for p in sets.read(name, count)))


def load_cache(decoder: Decoder, path: StrPath) -> None:
    """The program's replaceable weights must be those that the cache was computed with."""
    _check_path(path)
    with contextlib.closing(ByteRange.open(path)) as file, decoder.turn():
        record, buffers = read_conversation(file)
        count = len(record.tokens)
        with decoder.internals() as internals:
            model = internals.model
            if record.model != _identity(model):
                raise InputError(
                    f"{file.origin} was saved with another model than {model.origin}, or another "
                    "export of it; start a new conversation"
                )
            is_possible = record.furthest <= decoder.settings.context
            is_possible &= max(record.tokens, default=0) < decoder.vocabulary
            if not is_possible or record.buffers != _sizes(internals, count):
                raise FormatError(f"{file.origin}: its cache does not suit {model.origin}")
        if count and record.weights != decoder.text.weights:
            raise InputError(
                f"{file.origin} was saved with another adapter, or other bound weights; set those "
                "first, or start a new conversation"
            )
        tokens = with_tiles(record.tokens, record.tiles)
        text = CachedText(tokens, record.furthest, record.source, decoder.text.weights)
        with decoder.overwriting(text) as internals:
            assert internals.engine
            for name, content in buffers.items():
                internals.engine.state_sets.write(name, count, content.read())


def _check_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a saved conversation is a path, not a {type(path).__name__}")


def _sizes(internals: Internals, tokens: int) -> dict[str, int]:
    """The bytes of each buffer. An empty cache needs none."""
    if any(interpreter.layout.state for _, interpreter in internals.methods.values()):
        raise UnsupportedError(
            f"{internals.model.origin} keeps state on the CPU, which is not saved"
        )
    assert internals.engine
    sets = internals.engine.state_sets
    return {name: sets.nbytes(name, tokens) for name in sets.buffers() if tokens}


def _identity(model: Model) -> str:
    parts = [model.program.table.sha256(), *(blob.sha256() for blob in model.graphs)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()
