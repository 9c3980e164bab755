"""One delegate of a program: where the compiler meets the player.

A run needs a plan that serves its sizes, which is compiled if there is none. It then needs that
plan's playback for exactly those sizes. The latest of both are kept. Each set of state has its own
playbacks, and all share the plans.
"""

import contextlib
import sys
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runtime_shim.compiler.compilation import Compilation, compile_graph
from runtime_shim.compiler.graph import Graph, Sizes, cache_sizes, device_dtype, host_dtype
from runtime_shim.compiler.planner import BudgetError, DeviceProfile
from runtime_shim.compiler.tensor import State
from runtime_shim.player.device_array import DeviceArray
from runtime_shim.player.memory_limit import limit_for
from runtime_shim.player.player import Playback, Player, Progress, Value
from runtime_shim.player.residency import PIECES_IN_BUDGET, piece_bytes
from runtime_shim.player.state import DeviceState, StateSet
from runtime_shim.player.status import KernelFailure
from serialization.errors import FormatError, InputError, VkpteError
from serialization.plan import Plan
from serialization.plan.packing import narrowed
from serialization.vk.graph import SymInt, VkTensor

MAX_PLAYBACKS = 8
_MAX_PLANNED_DISPATCHES = 1 << 13  # In all the plans that are kept, at about a kilobyte each.

_Playbacks = OrderedDict[tuple[Sizes, int | None], Playback]
"""By their sizes and their memory budget. The one used last comes last."""

LayerOf = Callable[[int], str]
"""Says where in the model a call came from, or nothing if the file does not tell."""


class Invocation(NamedTuple):
    """A run of a delegate, for a tool to begin and play."""

    graph: Graph
    inputs: Sequence[Value]
    player: Player
    playback: Playback
    compilation: Compilation
    plan_seconds: float
    """The time that compiling the plan took, or 0 if an earlier run had it."""


class Tool(NamedTuple):
    play: Callable[[Invocation], None]
    fused: bool = True
    exact: bool = False
    """Whether to keep products from rounding their input, whatever the file allows."""


class Shortlist(NamedTuple):
    """Asks for only the largest values of a graph's one output, as sampling needs of logits."""

    size: int
    narrow: Callable[[np.ndarray, np.ndarray], tuple[Any, ...] | None]
    """Takes the values and their indices. It gives what is to stand for the output, or None if
    they are not enough, and the whole output is then read."""


class Caches:
    """A graph's key-value caches grow with the text, so that they cost what is used."""

    def __init__(self, player: Player, states: Sequence[State], positions: int) -> None:
        """`positions` is the input that says which slots a run writes."""
        self.states, self._player = states, player
        self._sizes, self._positions = cache_sizes(states), positions
        self._end = 0

    @property
    def written(self) -> int:
        """The slots from this one on still have their initial values."""
        return self._player.states.written.get(self, 0)

    @written.setter
    def written(self, slot: int) -> None:
        self._player.states.written[self] = slot

    def needs(self, inputs: Sequence[Value]) -> tuple[int, bool]:
        """How many slots a run needs, and whether it is a prompt that only appends.

        Such a prompt needs no backup. A single token's backup costs nothing.
        """
        positions, first, self._end = np.asarray(inputs[self._positions]), 0, sys.maxsize
        # A negative position counts from the end of the whole buffer.
        if positions.dtype.kind == "i" and positions.size and (least := int(positions.min())) >= 0:
            first, self._end = least, int(positions.max()) + 1
        states = self._player.states.on_device
        shapes = [states[each.name].shape for each in self.states if each.name in states]
        held = max([shape[-2] for shape in shapes if shape], default=0)
        slots = next((n for n in self._sizes if n >= max(held, self._end)), self._sizes[-1])
        return slots, first >= self.written and positions.size > 1

    def before_run(self, appends: bool) -> None:
        """Note the writes of the run that `needs` was last asked about."""
        if appends:
            self._player.journal.add(partial(self._clear_from, self.written))
        self.written = max(self.written, self._end)

    def _clear_from(self, slot: int) -> None:
        for state in self.states:
            device_state(self._player, state).clear_from(slot)
        self.written = slot


def device_state(player: Player, state: State) -> DeviceState:
    return player.state(state.name, state.initial.record, state.whole_shape)


class Delegate:
    def __init__(
        self,
        graph: Graph,
        player: Player,
        profile: DeviceProfile,
        peers: Sequence["Delegate"],
        layer_of: LayerOf | None,
        tool: Tool | None = None,
    ) -> None:
        """`peers` are all the delegates of its program."""
        self.graph, self._player, self._resident_profile = graph, player, profile
        self._peers, self._layer_of, self._tool = peers, layer_of, tool
        self.caches: Caches | None = None
        self.plans: list[tuple[int | None, Plan]] = []
        """Each with the memory budget that it serves. The one used last comes first."""
        self._by_states: dict[StateSet, _Playbacks] = defaultdict(OrderedDict)
        self._compilations: dict[Sizes, Compilation] = {}
        self._first_sizes: Sizes | None = None
        self._varying: set[int] = set()
        outputs = [graph.source.values[index] for index in graph.source.output_ids]
        self._output_dtypes = [host_dtype(v) if isinstance(v, VkTensor) else None for v in outputs]

    @property
    def input_count(self) -> int:
        return len(self.graph.inputs)

    def run(
        self,
        inputs: Sequence[Value],
        keep_as: Sequence[np.dtype] | None = None,
        shortlist: Shortlist | None = None,
    ) -> list[Any]:
        """Run the graph. With `keep_as`, the outputs are DeviceArrays of those dtypes."""
        given = [self._converted(position, value) for position, value in enumerate(inputs)]
        player, caches = self._player, self.caches
        with player.device.exclusive():
            slots, appends = caches.needs(given) if caches else (0, False)
            sizes = self.graph.sizes_of(given, slots, appends, shortlist.size if shortlist else 0)
            started = time.perf_counter()
            is_known = (sizes, player.budget) in self._playbacks
            playback = self._playback(sizes)
            seconds = 0.0 if is_known else time.perf_counter() - started
            if caches:
                caches.before_run(appends)
            if self._tool:
                compilation = self._compilations[sizes]
                self._tool.play(
                    Invocation(self.graph, given, player, playback, compilation, seconds)
                )
            else:
                player.begin(playback, given)
                player.play(playback)
            try:
                results = (
                    self._shortlisted(playback, shortlist)
                    if shortlist
                    else player.finish(playback, keep_as)
                )
            except KernelFailure as failure:
                layer = self._layer_of and self._layer_of(failure.call)
                place = self.graph.describe(failure.call) + (f" in {layer}" if layer else "")
                raise InputError(f"{place}: {failure.problem}") from None
            player.device.pipelines.save()
        return [
            value.astype(dtype, copy=False) if isinstance(value, np.ndarray) else value
            for value, dtype in zip(results, self._output_dtypes, strict=True)
        ]

    def prepare(self) -> None:
        """Compile for the largest shapes, unless they depend on an integer input."""
        self._with_largest(self._player.compile)

    def prepack(self, progress: Progress | None = None) -> None:
        self._with_largest(partial(self._player.prepack, progress=progress))

    def instrumented(self, tool: Tool) -> "Delegate":
        """A copy that shares the weights, arena and state, and lets the tool play its plans."""
        profile = self._resident_profile
        if tool.exact:
            profile = profile._replace(int8_activations=False)
        copy = Delegate(self.graph, self._player, profile, self._peers, self._layer_of, tool)
        copy.caches = self.caches
        return copy

    def with_graph(self, graph: Graph) -> "Delegate":
        """For another graph over the same weights and state. Its products round no input."""
        profile = self._resident_profile._replace(int8_activations=False)
        copy = Delegate(graph, self._player, profile, self._peers, self._layer_of)
        copy.caches = self.caches
        return copy

    def compilations(self) -> list[Compilation]:
        """Compiled anew, for each of the sizes that it has run or prepared lately."""
        return [compile_graph(self.graph, self._profile(b), sizes) for sizes, b in self._playbacks]

    def forget(self, states: StateSet) -> None:
        """Free the playbacks that run on this set."""
        for playback in self._by_states.pop(states, OrderedDict()).values():
            self._player.release(playback)

    def close(self) -> None:
        for states in list(self._by_states):
            self.forget(states)

    @property
    def _playbacks(self) -> _Playbacks:
        return self._by_states[self._player.states]

    def _shortlisted(self, playback: Playback, shortlist: Shortlist) -> list[Any]:
        values, indices = map(np.ravel, self._player.finish(playback, wanted=slice(1, None)))
        if (narrowed_output := shortlist.narrow(values, indices)) is not None:
            return [narrowed_output]
        return self._player.finish(playback, wanted=slice(1))

    def _largest_sizes(self) -> Sizes | None:
        inputs = self.graph.largest_inputs()
        if self.graph.size_inputs or any(each is None for each in inputs):
            return None
        slots, appends = self.caches.needs(inputs) if self.caches else (0, False)  # type: ignore[arg-type]
        return self.graph.sizes_of(inputs, slots, appends)

    def _with_largest(self, action: Callable[[Playback], None]) -> None:
        with self._player.device.exclusive():
            if sizes := self._largest_sizes():
                action(self._playback(sizes))
                self._player.device.pipelines.save()

    def _converted(self, position: int, given: Value) -> Value:
        value = self.graph.inputs[position]
        try:
            if isinstance(value, VkTensor):
                held_as, device = device_dtype(value).numpy, self._player.device
                is_there = isinstance(given, DeviceArray) and given.device is device
                if is_there and given.held_as == held_as:  # type: ignore[union-attr]
                    return given
                return narrowed(np.asarray(given), held_as)
            number: int = np.asarray(given).item()
            return int(number) if isinstance(value, SymInt) else number
        except OverflowError as error:
            raise InputError(f"{self.graph.label}, input {position}: {error}") from None
        except (TypeError, ValueError):
            raise FormatError(
                f"{self.graph.label}: input {position} is of the wrong kind"
            ) from None

    def _playback(self, sizes: Sizes) -> Playback:
        """A run that is refused here has changed nothing, not even the weights' budget."""
        player, budget = self._player, self._player.budget
        if playback := self._playbacks.get((sizes, budget)):
            self._playbacks.move_to_end((sizes, budget))
            return playback
        try:
            playback = player.load(self._plan(sizes, budget), budget)
            while smaller := player.admit(playback):
                playback = player.load(self._plan(sizes, smaller), smaller)
        except BudgetError as error:
            raise InputError(f"{error}; {self._advice(sizes, error, playback)}") from None
        if len(self._playbacks) == MAX_PLAYBACKS:
            player.release(self._playbacks.popitem(last=False)[1])
        self._playbacks[sizes, playback.budget] = playback
        return playback

    def _plan(self, sizes: Sizes, budget: int | None) -> Plan:
        """The plan for exactly these sizes."""
        profile = self._profile(budget)
        if self._tool:
            self._compilations[sizes] = compile_graph(
                self.graph, profile, sizes, fused=self._tool.fused
            )
            return self._compilations[sizes].plan
        for position, (own_budget, plan) in enumerate(self.plans):
            if own_budget == budget and (found := plan.at(sizes)):
                self.plans.insert(0, self.plans.pop(position))
                return found
        found = None
        if variables := self._variables(sizes):
            # Compiling for plain numbers below gives the same error, and the only one that counts.
            with contextlib.suppress(VkpteError):
                plan = compile_graph(self.graph, profile, sizes, variables).plan
                found = plan.at(sizes)
        if found is None:
            plan = found = compile_graph(self.graph, profile, sizes).plan
        self.plans.insert(0, (budget, plan))
        while len(self.plans) > MAX_PLAYBACKS and (
            sum(len(each.dispatches) + 1 for _, each in self.plans) > _MAX_PLANNED_DISPATCHES
        ):
            self.plans.pop()
        return found

    def _variables(self, sizes: Sizes) -> list[int]:
        """The sizes to keep symbolic: those that have been seen to vary.

        So the first plan, which a program waits for, has none. Sizes of 0 and 1 take paths of
        their own everywhere, and stay plain numbers too.
        """
        first = self._first_sizes = self._first_sizes or sizes
        self._varying.update(
            at for at, pair in enumerate(zip(first, sizes, strict=False)) if pair[0] != pair[1]
        )
        plain = enumerate(sizes)
        return [at for at, size in plain if at in self._varying and type(size) is int and size > 1]

    def _profile(self, budget: int | None) -> DeviceProfile:
        piece = budget and piece_bytes(self._player.limits, budget)
        return self._resident_profile._replace(piece_bytes=piece)

    def _advice(self, sizes: Sizes, error: BudgetError, playback: Playback | None) -> str:
        """Names the least memory with which every delegate of the program can be compiled.

        Compiling is repeated after each weight that does not fit, since a later one may need more.
        """
        pending = [(self, sizes), *((peer, peer._largest_sizes()) for peer in self._peers)]
        piece = error.piece_bytes
        while pending:
            delegate, given = pending.pop()
            try:
                if given:
                    compile_graph(delegate.graph, self._profile(piece * PIECES_IN_BUDGET), given)
            except BudgetError as later:
                if later.piece_bytes > piece:
                    piece = later.piece_bytes
                    pending.append((delegate, given))
            except VkpteError:
                continue  # No budget cures this error. The run that meets it will report it.
        budget = piece * PIECES_IN_BUDGET
        advice = f"give the program at least {budget:,} bytes"
        if playback and isinstance(self._player.memory_limit, int):
            limit = limit_for(budget, self._player.other_bytes(playback))
            return f"{advice}, or a memory_limit of {limit:,}"
        return advice
