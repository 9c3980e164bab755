"""Feeds tokens to a program's cached method, and remembers which ones the cache holds."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from runtime_shim.delegate import Shortlist
from runtime_shim.player.memory_limit import automatic_limit
from runtime_shim.program import Program, Progress
from serialization import FormatError, InputError
from serialization.extras.generation import ENCODER, SETTINGS, Settings, cached_method

# A delegate keeps recordings for its last eight sizes. So inputs are padded to the next of these
# lengths, or to the model's largest. Those that cannot be go in powers of two.
_LENGTHS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384)
_SHORT_CHUNK = 128
"""The most tokens in one call, unless a GPU has room for the file's longest chunk."""


class Decoder:
    def __init__(self, program: Program, origin: str) -> None:
        self._method = method = cached_method(program.methods)
        if method not in program.methods or SETTINGS not in program.objects:
            raise InputError(
                f"{origin} has no key-value cache to generate with; make it with `vkpte export` "
                "from a language model, with no option that sets input shapes"
            )
        self.settings = Settings.from_bytes(program.objects[SETTINGS], origin)
        self._rules, signature = self.settings.cache, program.methods[method]
        lengths = [(1,)] if self._rules.plain_length else []
        match [spec.shape for spec in (*signature.inputs, *signature.outputs)]:
            case [(1, int(chunk)), (_,), *rest, (1, int(vocabulary))] if chunk and rest == lengths:
                self._chunk, self.vocabulary = chunk, vocabulary
            case _:
                raise FormatError(f"{origin}: {method!r} does not map ids and positions to logits")
        if self.settings.start_tokens and ENCODER not in program.methods:
            raise FormatError(f"{origin}: its settings need the method {ENCODER!r}, which it lacks")
        self._program, self._changes = program, program.changes
        self._source: np.ndarray | None = None
        self._held: list[int] = []
        self._furthest = 0
        """The most tokens that the cache has held since it was last empty."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Holds the program for one step, and gives whether the cache is as the last step left it.

        If anyone else has run, reset or rebound the program since, the cached tokens are forgotten.
        """
        with self._program.internals(keeps_state=True):
            if not (is_current := self._program.changes == self._changes):
                self._held, self._source = [], None
            try:
                yield is_current
            finally:
                self._changes = self._program.changes

    def prepack(self, progress: Progress | None = None) -> None:
        """Load the weights, without taking memory for longer chunks than will be fed."""
        if self._longest_chunk() == self._chunk:
            self._program.prepack(self._method, progress=progress)
            return
        with self.turn():
            self._held.clear()
            self.feed([0])
            self._held.clear()

    def encode(self, source: np.ndarray) -> None:
        """Run the encoder, unless the state already holds what it makes of this."""
        if self._source is None or not np.array_equal(source, self._source):
            self._source = None
            self._held.clear()
            self._program.run(source, method=ENCODER)
            self._source = source.copy()

    def rewind(self, tokens: Sequence[int]) -> int:
        """Keep what the cache shares with the start of `tokens`, and say how much that is.

        The last token is never kept, because its logits are wanted. Stale entries need no
        clearing: a query sees only the positions up to its own.
        """
        pairs = zip(self._held, tokens[:-1], strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        rules, lengths = self._rules, sorted((self._furthest, len(tokens)))
        if rules.rewind is not None and self._furthest - kept > rules.rewind:
            kept = 0
        if rules.plain_length and lengths[1] > rules.plain_length:
            are_both_past = rules.switches and lengths[0] > rules.plain_length
            kept = kept if are_both_past else 0
        del self._held[kept:]
        return kept

    def feed(self, tokens: Sequence[int], shortlist: Shortlist | None = None) -> Any:
        """Append one or more tokens, and return the logits for the one after them.

        A GPU gives what `shortlist` makes of the largest logits instead, when those are enough.
        """
        rules, held = self._rules, self._held
        total = len(held) + len(tokens)
        if rules.switches and len(held) <= (rules.plain_length or 0) < total:
            tokens = [*held, *tokens]
            held.clear()
        if not held:
            self._furthest = 0
        lengths = [np.array([total])] if rules.plain_length else []
        while tokens:
            order = self._order(len(tokens))
            part, tokens = tokens[: order[-1] + 1], tokens[order[-1] + 1 :]
            ids, positions = np.array([part], np.int64)[:, order], order + len(held)
            try:
                logits = self._run([ids, positions, *lengths], shortlist)
            except BaseException:
                if rules.rewind is not None:
                    held.clear()  # An interrupt may have come after the state moved on.
                raise
            held += part
            self._furthest = max(self._furthest, len(held))
        return logits

    def _run(self, inputs: list[np.ndarray], shortlist: Shortlist | None) -> Any:
        with self._program.internals() as internals:
            # A CPU driver's logits are in the host's memory already, where numpy sorts faster.
            if not (internals.engine and internals.engine.player.limits.gpu):
                shortlist = None
            (found,) = internals.run(self._method, inputs, {}, shortlist=shortlist)
        return found if isinstance(found, tuple) else found[0]

    def _order(self, waiting: int) -> np.ndarray:
        """Which of the waiting tokens the next call gets."""
        chunk = self._longest_chunk() if waiting > _SHORT_CHUNK else self._chunk
        count = min(waiting, chunk)
        if not self._rules.pads:
            return np.arange(1 << count.bit_length() - 1)
        length = next((n for n in _LENGTHS if count <= n < chunk), chunk)
        # Padding repeats the last token in its own position, which changes no result.
        return np.minimum(np.arange(length), count - 1)

    def _longest_chunk(self) -> int:
        """Long chunks fill a large card. They gain nothing on a CPU, and may displace no weight."""
        if self._chunk <= _SHORT_CHUNK:
            return self._chunk
        with self._program.internals(keeps_state=True) as internals:
            engine = internals.engine
            if engine is None or not engine.player.limits.gpu or engine.player.budget:
                return _SHORT_CHUNK
            limit = engine.player.memory_limit
            if limit == "auto":
                stats = engine.stats()
                held = stats.weight_bytes + stats.activation_bytes + stats.state_bytes
                limit = automatic_limit(engine.device.free_bytes(), held)
            return self._chunk if limit is None or self._most_bytes <= limit else _SHORT_CHUNK

    @cached_property
    def _most_bytes(self) -> int:
        """The device memory for the longest chunk, with the whole cache."""
        # Imported here so that a CPU driver, or an older file, does not wait for the debuggers.
        from runtime_shim.debugging import predict_memory

        with self._program.internals(keeps_state=True) as internals:
            assert internals.engine
            needs = predict_memory(internals.model, self._method, internals.engine.player.limits)
        # The prediction knows no tuned kernel and no rounded input, which may take more room.
        return needs.peak + needs.activations
