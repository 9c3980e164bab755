"""A run of dispatches that is recorded as one command buffer, with the weights that it needs."""

import struct
from collections.abc import Callable, Sequence

from runtime_shim.compiler.encoder import OPERAND_BYTES, OPERANDS_AT, Dispatch
from runtime_shim.compiler.launch import Demand
from runtime_shim.compiler.tensor import OperandRange, Storage
from runtime_shim.player.demands import Demands
from runtime_shim.player.device.commands import Command, CommandBuffer
from runtime_shim.player.device.memory import Allocation
from runtime_shim.player.residency import Piece
from runtime_shim.player.resources import Resources
from runtime_shim.player.weight import Weight
from serialization.errors import UnsupportedError
from serialization.rounding import round_up

_MAX_DISPATCHES = 512


def piece_of(window: OperandRange, piece_bytes: int, on_demand: bool = False) -> Piece:
    """What to load for a window: the whole weight, unless that is larger than `piece_bytes`."""
    weight = window.storage
    assert isinstance(weight, Weight)
    if weight.nbytes <= piece_bytes and not on_demand:
        return Piece(weight.identity, 0, weight.nbytes, weight)
    return Piece(weight.identity, window.start, window.size, weight, on_demand)


def cut(
    dispatches: Sequence[Dispatch],
    resources: Resources,
    make: Callable[..., CommandBuffer] = CommandBuffer,
) -> list["Segment"]:
    """Divide the dispatches into segments.

    Each is short enough for one submit, and has few enough weights that the next segment's can be
    loaded while it runs.
    """
    weights = resources.weights
    segments: list[Segment] = []
    held = 0
    for dispatch in dispatches:
        windows = [
            w for w in dict.fromkeys(dispatch.windows) if w and isinstance(w.storage, Weight)
        ]
        demand = dispatch.demand
        pieces = dict.fromkeys(piece_of(w, weights.piece_bytes, bool(demand)) for w in windows)
        size = sum(round_up(piece.size, resources.device.limits.alignment) for piece in pieces)
        seconds = resources.speed.seconds(dispatch)
        if (
            not segments
            or segments[-1].demand != demand
            or segments[-1].seconds + seconds > resources.max_submit_seconds
            or (size and held and held + size > weights.segment_bytes)
            or len(segments[-1].dispatches) == _MAX_DISPATCHES
        ):
            segments.append(Segment(resources, make, demand))
            held = 0
        segments[-1].dispatches.append(dispatch)
        segments[-1].pieces += pieces
        segments[-1].seconds += seconds
        held += size
    return segments


def run_segments(
    segments: Sequence["Segment"],
    find: Callable[[Storage], Allocation],
    resources: Resources,
    demands: Demands,
) -> None:
    """Run the segments in as few submits as the bound on a submit's time allows, and wait."""
    queue = resources.device.queue
    batch: list[CommandBuffer] = []
    seconds, last_ticket = 0.0, 0
    for segment in segments:
        if batch and (segment.demand or not segment.is_resident()):
            # The device computes what it has been given while this segment's weights load.
            resources.submit(batch)
            batch, seconds = [], 0.0
        elif batch and seconds + segment.seconds > resources.max_submit_seconds:
            # Ctrl-C has to wait for all submitted work, so at most two full submits are queued.
            ticket = resources.submit(batch)
            queue.wait(last_ticket)
            batch, seconds, last_ticket = [], 0.0, ticket
        if segment.demand is None or demands.is_met(segment.demand):
            batch.append(segment.bind(find))
            seconds += segment.seconds
    if batch:
        resources.submit(batch)
    queue.wait()


class Segment:
    """Consecutive dispatches, recorded again only when the arena or a weight has moved."""

    def __init__(
        self, resources: Resources, make: Callable[..., CommandBuffer], demand: Demand | None
    ) -> None:
        self._make = make
        self.demand = demand
        """If it has one, it is skipped unless that is met."""
        self.dispatches: list[Dispatch] = []
        self.pieces: list[Piece] = []
        self.seconds = 0.0
        """The estimated time of its dispatches."""
        self.stamp: int | None = None
        """If the plan changes buffers: the number of dispatches up to this segment's end.

        The segment writes it to the status, so that an interrupted run knows what to undo.
        """
        self._resources = resources
        self._recording: CommandBuffer | None = None
        self._parameters: Allocation | None = None
        # The arena's generation and the weights' places at the time of recording.
        self._recorded_for: tuple[int, list[Allocation]] | None = None

    def is_resident(self) -> bool:
        """Whether `bind` will neither load nor evict a weight."""
        weights = self._resources.weights
        if self._recorded_for and weights.stays_put:
            return True
        return weights.keeps(self.pieces)

    def bind(self, find: Callable[[Storage], Allocation]) -> CommandBuffer:
        """Load the weights and return the recording. `find` locates every other storage."""
        weights, generation = self._resources.weights, self._resources.arena.generation
        if not (weights.stays_put and self._recorded_for and self._recorded_for[0] == generation):
            # An eviction closes the recording, because drivers keep much memory for each one.
            # Ctrl-C may cut an eviction short, so the comparison below is what keeps a stale
            # recording from running.
            allocations = weights.acquire(self.pieces, on_move=self.close)
            if self._recorded_for != (generation, allocations):
                self._recorded_for = None
                self._record(find, dict(zip(self.pieces, allocations, strict=True)))
                self._recorded_for = generation, allocations
        assert self._recording is not None
        return self._recording

    def _record(
        self, find: Callable[[Storage], Allocation], weights: dict[Piece, Allocation]
    ) -> None:
        resources = self._resources
        device = resources.device

        def locate(window: OperandRange) -> Allocation:
            if not isinstance(window.storage, Weight):
                return find(window.storage).part(window.start, window.size)
            piece = piece_of(window, resources.weights.piece_bytes, bool(self.demand))
            return weights[piece].part(window.start - piece.start, window.size)

        sizes = [round_up(len(d.parameters), device.limits.alignment) for d in self.dispatches]
        self._parameters = self._parameters or resources.pool.allocate(sum(sizes))
        self._recording = self._recording or self._make(device.queue)
        block, commands, hazards = bytearray(), [], _Hazards()
        for dispatch, size in zip(self.dispatches, sizes, strict=True):
            own = self._parameters.part(len(block), size)
            parameters = bytearray(dispatch.parameters.ljust(size, b"\0"))
            routes = dispatch.kernel.routes
            bound = _bind(dispatch, locate, parameters, device.limits.max_binding_bytes)
            if dispatch.can_fail:
                bound[routes[-1]] = resources.status.failure, True
            # Every binding needs a buffer. Those that go unused get the dispatch's own parameters.
            bindings = [bound[at][0] if at in bound else own for at in range(max(routes) + 1)]
            touched = list(bound.values())
            pipeline = device.pipelines.get(dispatch.kernel)
            commands.append(Command(pipeline, bindings, dispatch.groups, hazards.add(touched)))
            block += parameters
        device.transfer.write(self._parameters, 0, memoryview(block))
        stamp = None if self.stamp is None else (resources.status.progress, self.stamp)
        self._recording.record(commands, stamp)
        resources.recordings += 1

    def close(self) -> None:
        # Forgotten first, so that an interrupt leaves nothing that is freed and still in use.
        recording, parameters = self._recording, self._parameters
        self._recording = self._parameters = self._recorded_for = None
        if recording:
            recording.close()
        if parameters:
            self._resources.pool.free(parameters)


def _bind(
    dispatch: Dispatch,
    locate: Callable[[OperandRange], Allocation],
    parameters: bytearray,
    limit: int,
) -> dict[int, tuple[Allocation, bool]]:
    """Each binding's range of memory, and whether it is written.

    Operands may share a binding, so this also writes each one's offset and address into
    `parameters`.
    """
    routes = dispatch.kernel.routes
    places = {slot: (locate(w), w) for slot, w in enumerate(dispatch.windows) if w}
    bound: dict[int, tuple[Allocation, bool]] = {}
    for slot, (place, window) in places.items():
        other, written = bound.get(routes[slot], (place, False))
        start = min(place.offset, other.offset)
        size = max(place.offset + place.size, other.offset + other.size) - start
        if other.block is not place.block or size > limit:
            raise UnsupportedError(
                f"this device has so few bindings that activations must lie within {limit:,} "
                "bytes of each other; use a smaller batch or shorter inputs"
            )
        bound[routes[slot]] = Allocation(place.block, start, size), written or window.written
    for slot, (place, window) in places.items():
        start, at = bound[routes[slot]][0].offset, OPERANDS_AT + slot * OPERAND_BYTES
        (base,) = struct.unpack_from("<i", parameters, at)
        base += (place.offset - start) * 8 // window.storage.encoding.bits
        struct.pack_into("<iQ", parameters, at, base, place.block.address + start)
    return bound


class _Hazards:
    """The memory touched since the last barrier."""

    def __init__(self) -> None:
        self._pending: list[tuple[Allocation, bool]] = []

    def add(self, touched: list[tuple[Allocation, bool]]) -> bool:
        """Whether a dispatch that touches these ranges must wait for the ones before it."""
        must_wait = len(self._pending) > 32 or any(
            (writes or wrote) and new.overlaps(old)
            for new, writes in touched
            for old, wrote in self._pending
        )
        self._pending = touched if must_wait else self._pending + touched
        return must_wait
