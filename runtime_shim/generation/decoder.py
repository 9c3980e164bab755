"""Feeds tokens to a program's cached method, and remembers which ones the cache holds."""

import contextlib
import copy
import functools
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from runtime_shim.compiler.every_position import for_every_position
from runtime_shim.delegate import Shortlist
from runtime_shim.generation.vision import EMBEDDINGS, TOWER, VISION, Tile, Vision
from runtime_shim.host.interpreter import Interpreter
from runtime_shim.internals import Internals
from runtime_shim.player.memory_limit import automatic_limit
from runtime_shim.player.state import StateSet
from runtime_shim.program import Program, Progress
from serialization import FormatError, InputError, UnsupportedError
from serialization.extras.generation import ENCODER, SETTINGS, Settings, cached_method

# A delegate keeps recordings for its last eight sizes. So inputs are padded to the next of these
# lengths, or to the model's largest. Those that cannot be go in powers of two.
_LENGTHS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384)
_SHORT_CHUNK = 128
"""The most tokens in one call, unless a GPU has room for the file's longest chunk."""
CHECKED = 8
"""The most tokens in a call that checks a draft."""
_CHECKED_LENGTHS = (4, CHECKED)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


@dataclass(frozen=True)
class CachedText:
    """What a cache's state stands for."""

    tokens: list[int]
    furthest: int
    """The most tokens that it has held since it was last empty."""
    source: str
    """The SHA256 of the encoder's input, if there was one."""
    weights: str
    """The SHA256 of the replaced weights, such as an adapter's, that it was computed with."""


class Decoder:
    """It works on the program's own state. `fork` makes one with a cache of its own."""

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
        self.vision = _read_vision(program, method, origin)
        inputs = signature.inputs[: 2 + len(lengths)] if self.vision else signature.inputs
        match [spec.shape for spec in (*inputs, *signature.outputs)]:
            case [(1, int(chunk)), (_,), *rest, (1, int(vocabulary))] if chunk and rest == lengths:
                self._chunk, self.vocabulary = chunk, vocabulary
            case _:
                raise FormatError(f"{origin}: {method!r} does not map ids and positions to logits")
        block = self.vision.tile_tokens if self.vision and self.vision.two_way else 1
        if block > (self._chunk if self._rules.pads else 1):
            raise FormatError(f"{origin}: {method!r} cannot take a whole image in one call")
        if self.settings.start_tokens and ENCODER not in program.methods:
            raise FormatError(f"{origin}: its settings need the method {ENCODER!r}, which it lacks")
        self._program, self._changes = program, program.changes
        self._states: StateSet | None = None
        self._checker = cache(partial(_checker, program, method))  # Forks share it.
        self._drop: weakref.finalize[Any, Decoder] | None = None
        self._source = self._weights = ""
        self.user: object = None
        """Whoever made the last step, if it was completed."""
        self._held: list[int] = []
        self._furthest = 0
        """The most tokens that the cache has held since it was last empty."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Holds the program for one step, and gives whether the cache is as the last step left it.

        The cached tokens are forgotten if the weights have been replaced since, or if they are in
        the program's own state and anyone else has run or reset that.
        """
        with self.internals(keeps_state=True) as internals:
            weights = internals.engine.replacements.digest() if internals.engine else ""
            is_untouched = bool(self._states) or self._program.changes == self._changes
            if not (is_current := is_untouched and weights == self._weights):
                self._held, self._source, self._weights = [], "", weights
            try:
                yield is_current
            finally:
                self._changes = self._program.changes

    def internals(self, keeps_state: bool = False) -> contextlib.AbstractContextManager[Internals]:
        """The program, with this decoder's state."""
        if self._drop and not self._drop.alive:
            raise InputError("the conversation is closed; start another")
        return self._program.internals(keeps_state=keeps_state, states=self._states)

    def fork(self, shares_source: bool = False) -> "Decoder":
        """Another decoder, with an empty cache. With `shares_source`, it has no copy of the state
        that the decoding method only reads, such as an encoder's result, and uses this one's."""
        other = copy.copy(self)
        other._held, other._furthest, other._source, other.user = [], 0, "", None
        with self._program.internals(keeps_state=True) as internals:
            if internals.engine is None or internals.model.foreign_backends():
                raise UnsupportedError(
                    f"{internals.model.origin} has only one cache, since Vulkan does not run it all"
                )
            sets, delegates = (
                internals.engine.state_sets,
                internals.interpreter(self._method).delegates,
            )
            written = {state.name for each in delegates for state in each.graph.written_states()}
            other._states = sets.new(
                self._states, sets.buffers().keys() - written if shares_source else ()
            )
            other._drop = weakref.finalize(other, sets.dropped.append, other._states)
        return other

    def close(self) -> None:
        """Free a forked decoder's cache. Dropping the decoder does so too, a little later."""
        if self._drop and self._drop.alive:
            self._drop()
            # A closed program has freed it already.
            with contextlib.suppress(InputError), self._program.internals(keeps_state=True):
                pass

    @property
    def weight_bytes(self) -> int:
        with self._program.internals(keeps_state=True) as internals:
            return sum(internals.model.needed.values())

    @property
    def text(self) -> CachedText:
        return CachedText(list(self._held), self._furthest, self._source, self._weights)

    @contextlib.contextmanager
    def overwriting(self, text: CachedText) -> Iterator[Internals]:
        """The block gives the state the values that stand for this text."""
        count, held = len(text.tokens), len(self._held)
        self._held, self._source, self.user = [], "", None
        if held < count:
            # A run grows the cache within the memory limit.
            lengths = [np.array([count])] if self._rules.plain_length else []
            self._call(self._method, np.array([[0]]), np.array([count - 1]), *lengths)
        with self.internals() as internals:
            yield internals
        self._held, self._furthest = list(text.tokens), text.furthest
        self._source, self._weights = text.source, text.weights

    def copy_from(self, other: "Decoder") -> None:
        """Hold the other's text. Both must have been given the same source and weights."""
        text = other.text
        # The keys of the same tokens may differ if the texts' lengths do.
        start = shared_length(self._held, text.tokens) * (len(self._held) == len(text.tokens))
        with other.internals() as internals:
            assert internals.engine
            source, on_host = internals.engine.player.states, dict(internals.host.state)
        with self.overwriting(text) as internals:
            assert internals.engine
            internals.engine.state_sets.copy(source, start, len(text.tokens))
            internals.host.state = on_host

    def shared_with(self, tokens: Sequence[int]) -> int:
        """How many of their first tokens the cache holds."""
        return shared_length(self._held, tokens)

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
        digest = hashlib.sha256(f"{source.dtype}{source.shape}".encode() + source.tobytes())
        if digest.hexdigest() != self._source:
            self._source = ""
            self._held.clear()
            self._call(ENCODER, source)
            self._source = digest.hexdigest()

    def rewind(self, tokens: Sequence[int]) -> int:
        """Keep what the cache shares with the start of `tokens`, and say how much that is.

        The last token is never kept, because its logits are wanted. Stale entries need no
        clearing: a query sees only the positions up to its own.
        """
        kept = self.shared_with(tokens[:-1])
        kept = self.vision.whole_tiles(tokens, kept) if self.vision else kept
        rules, lengths = self._rules, sorted((self._furthest, len(tokens)))
        if rules.rewind is not None and self._furthest - kept > rules.rewind:
            kept = 0
        if rules.plain_length and lengths[1] > rules.plain_length:
            are_both_past = rules.switches and lengths[0] > rules.plain_length
            kept = kept if are_both_past else 0
        self._held = list(tokens[:kept])
        return kept

    def keep(self, count: int) -> None:
        """Forget the tokens after the first `count`, such as the wrong part of a draft."""
        del self._held[count:]

    def draft_room(self, length: int) -> int:
        """How many tokens may be checked after a text of this length, along with its last one."""
        rules = self._rules
        can_rewind = rules.rewind is None or rules.rewind >= CHECKED
        if not (can_rewind and rules.pads and self._chunk >= CHECKED and self._checker()):
            return 0
        return max(min(CHECKED - 1, (rules.plain_length or self.settings.context) - length), 0)

    def feed(
        self, tokens: Sequence[int], shortlist: Shortlist | None = None, every: bool = False
    ) -> Any:
        """Append one or more tokens, and return the logits for the one after them.

        A GPU gives what `shortlist` makes of the largest logits instead, when those are enough.
        With `every`, it returns the logits after each token; `draft_room` says how many may come.
        """
        rules, held = self._rules, self._held
        total = len(held) + len(tokens)
        if rules.switches and len(held) <= (rules.plain_length or 0) < total:
            tokens = [*held, *tokens]
            held.clear()
        if not held:
            self._furthest = 0
        lengths = [np.array([total])] if rules.plain_length else []
        embed = functools.lru_cache(maxsize=1)(self._embed)  # A tile may span several calls.
        while tokens:
            order = self._order(tokens, every)
            part, tokens = tokens[: order[-1] + 1], tokens[order[-1] + 1 :]
            ids, positions = np.array([part], np.int64)[:, order], order + len(held)
            seen = self.vision.decoder_inputs(held, part, embed) if self.vision else {}
            named = {name: rows[order] for name, rows in seen.items()}
            try:
                logits = self._run([ids, positions, *lengths], named, shortlist, every)
            except BaseException:
                if rules.rewind is not None:
                    held.clear()  # An interrupt may have come after the state moved on.
                raise
            held += part
            self._furthest = max(self._furthest, len(held))
        return logits

    def _embed(self, tile: Tile) -> np.ndarray:
        embeddings = self._call(TOWER, *tile.inputs)[0]
        if embeddings.shape[:-1] != (tile.tokens,):
            raise FormatError(
                f"{TOWER!r} gives {list(embeddings.shape)} for {tile.tokens} tokens; export the "
                "model again"
            )
        return embeddings

    def _call(self, method: str, *inputs: Any, **named: Any) -> list[np.ndarray]:
        with self.internals(keeps_state=True), self._program.using(self._states):
            return self._program.run(*inputs, method=method, **named)

    def _run(
        self,
        inputs: list[np.ndarray],
        named: dict[str, np.ndarray],
        shortlist: Shortlist | None,
        every: bool,
    ) -> Any:
        with self.internals() as internals:
            # A CPU driver's logits are in the host's memory already, where numpy sorts faster.
            if not (internals.engine and internals.engine.player.limits.gpu):
                shortlist = None
            if not (every or shortlist):
                return self._call(self._method, *inputs, **named)[0][0]
            how: dict[str, Any] = (
                {"interpreter": self._checker()} if every else {"shortlist": shortlist}
            )
            (found,) = internals.run(self._method, inputs, named, **how)
        return found if isinstance(found, tuple) else found[0]

    def _order(self, waiting: Sequence[int], every: bool) -> np.ndarray:
        """Which of the waiting tokens the next call gets."""
        chunk = self._longest_chunk() if len(waiting) > _SHORT_CHUNK else self._chunk
        count = min(len(waiting), chunk)
        if self.vision and self.vision.two_way:
            chunk = max(chunk, self.vision.tile_tokens)
            count = self.vision.whole_tiles(waiting, min(len(waiting), chunk))
        if not self._rules.pads:
            return np.arange(1 << count.bit_length() - 1)
        length = next(
            (n for n in (_CHECKED_LENGTHS if every else _LENGTHS) if count <= n < chunk), chunk
        )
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


def _checker(program: Program, method: str) -> Interpreter | None:
    """The method, but with every token's logits, if its graph allows that."""
    with program.internals(keeps_state=True) as internals:
        return internals.interpreter(method).with_graph(partial(for_every_position, most=CHECKED))


def _read_vision(program: Program, method: str, origin: str) -> Vision | None:
    if VISION not in program.objects:
        return None
    vision = Vision.from_bytes(program.objects[VISION], origin)
    names = [spec.name for spec in program.methods[method].inputs]
    if TOWER not in program.methods or EMBEDDINGS not in names:
        raise FormatError(f"{origin}: the object {VISION!r} needs methods that take an image")
    return vision
