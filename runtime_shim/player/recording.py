"""Consecutive dispatches of a plan, recorded as one command buffer and replayed."""

import struct
from collections.abc import Callable, Sequence

from runtime_shim.player.device import Device
from runtime_shim.player.device.commands import (
    Command,
    CommandBuffer,
    Order,
    TimedCommandBuffer,
)
from runtime_shim.player.device.memory import Allocation, Pool
from runtime_shim.player.residency import Piece
from runtime_shim.player.status import Status
from serialization.errors import UnsupportedError
from serialization.plan import OPERAND_BYTES, OPERANDS_AT, BufferRange, Demand, Dispatch, Plan
from serialization.rounding import round_up

_OPERAND = struct.Struct("<iQ")
_MAX_PENDING = 32  # Past so many ranges, a barrier costs less than comparing them all.

Touched = list[tuple[Allocation, bool]]
"""The ranges of memory that a dispatch binds, each with whether it is written."""


class Recording:
    """It is recorded again only when memory that it uses has moved."""

    def __init__(self, device: Device, pool: Pool, demand: Demand | None, timed: bool) -> None:
        self._device, self._pool, self._timed = device, pool, timed
        self.demand = demand
        """If it has one, it is skipped unless that is met."""
        self.order: list[int] = []
        """Its dispatches, by their positions in the plan. Those of a loop come many times."""
        self.pieces: dict[Piece, None] = {}
        """The weights that it needs, in order."""
        self.seconds = 0.0
        """The estimated time of its dispatches."""
        self.commands: CommandBuffer | None = None
        self.weights: list[Allocation] | None = None
        """Where its pieces were when it was recorded. None unless the recording is complete."""
        self._parameters: Allocation | None = None

    def record(
        self, plan: Plan, locate: Callable[[int, BufferRange], Allocation], status: Status
    ) -> None:
        """`locate` gives the memory of an operand of the dispatch at a position."""
        device, alignment = self._device, self._device.limits.alignment
        indices = {position: index for index, position in enumerate(dict.fromkeys(self.order))}
        sizes = [round_up(len(plan.dispatches[at].parameters), alignment) for at in indices]
        self._parameters = self._parameters or self._pool.allocate(sum(sizes))
        if self.commands is None:
            self.commands = (
                TimedCommandBuffer(device.queue, device.physical)
                if self._timed
                else CommandBuffer(device.queue)
            )
        block, commands, touched = bytearray(), [], []
        for position, size in zip(indices, sizes, strict=True):
            dispatch, own = plan.dispatches[position], self._parameters.part(len(block), size)
            pipeline = plan.pipelines[dispatch.pipeline]
            parameters = bytearray(dispatch.parameters.ljust(size, b"\0"))
            places = [locate(position, each) if each else None for each in dispatch.operands]
            bound = self._bind(plan, dispatch, places, parameters)
            if dispatch.can_fail:
                bound[pipeline.bindings[-1]] = status.failure, True
            # Every binding needs a buffer. Those that go unused get the dispatch's own parameters.
            count = max(pipeline.bindings) + 1
            bindings = [bound[at][0] if at in bound else own for at in range(count)]
            commands.append(Command(device.pipelines.get(pipeline), bindings, dispatch.groups))
            touched.append(list(bound.values()))
            block += parameters
        device.transfer.write(self._parameters, 0, memoryview(block))
        # The stamp tells an interrupted run how many dispatches it has to undo.
        stamp = (status.progress, max(indices) + 1) if plan.backups else None
        order = _with_barriers([indices[position] for position in self.order], touched)
        self.commands.record(commands, order, stamp)

    def _bind(
        self,
        plan: Plan,
        dispatch: Dispatch,
        places: Sequence[Allocation | None],
        parameters: bytearray,
    ) -> dict[int, tuple[Allocation, bool]]:
        """Each binding's range of memory, and whether it is written.

        Operands may share a binding, so this also writes each one's offset and address into
        `parameters`.
        """
        bindings = plan.pipelines[dispatch.pipeline].bindings
        operands = zip(bindings, dispatch.operands, places, strict=False)
        present = [
            (slot, at, o, place) for slot, (at, o, place) in enumerate(operands) if o and place
        ]
        bound: dict[int, tuple[Allocation, bool]] = {}
        for _, binding, operand, place in present:
            if binding in bound:
                other, written = bound[binding]
                bound[binding] = self._covering(place, other), written or operand.written
            else:
                bound[binding] = place, operand.written
        for slot, binding, operand, place in present:
            start, at = bound[binding][0].offset, OPERANDS_AT + slot * OPERAND_BYTES
            base, _ = _OPERAND.unpack_from(parameters, at)
            if place.offset != start:
                base += (place.offset - start) * 8 // plan.buffers[operand.buffer].encoding.bits
            _OPERAND.pack_into(parameters, at, base, place.block.address + start)
        return bound

    def _covering(self, one: Allocation, other: Allocation) -> Allocation:
        start, limit = min(one.offset, other.offset), self._device.limits.max_binding_bytes
        size = max(one.offset + one.size, other.offset + other.size) - start
        if one.block is not other.block or size > limit:
            raise UnsupportedError(
                f"this device has so few bindings that activations must lie within {limit:,} "
                "bytes of each other; use a smaller batch or shorter inputs"
            )
        return Allocation(one.block, start, size)

    def close(self) -> None:
        # Forgotten first, so that an interrupt leaves nothing that is freed and still in use.
        commands, parameters = self.commands, self._parameters
        self.commands = self._parameters = self.weights = None
        if commands:
            commands.close()
        if parameters:
            self._pool.free(parameters)


def _with_barriers(indices: Sequence[int], touched: Sequence[Touched]) -> Order:
    """A dispatch waits only if it depends on memory that was touched since the last barrier."""
    order: list[tuple[int, bool]] = []
    pending: Touched = []
    for index in indices:
        must_wait = len(pending) > _MAX_PENDING or _conflict(touched[index], pending)
        pending = touched[index] if must_wait else pending + touched[index]
        order.append((index, must_wait))
    return order


def _conflict(later: Touched, earlier: Touched) -> bool:
    for new, writes in later:
        for old, wrote in earlier:
            if (
                (writes or wrote)
                and new.block is old.block
                and -new.size < new.offset - old.offset < old.size
            ):
                return True
    return False
