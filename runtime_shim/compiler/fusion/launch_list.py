"""A list of launches that knows who reads and writes each storage, and so what may be moved."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeVar

from runtime_shim.compiler.launch import Launch
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import Scratch, SplatOrIota, Storage, Tensor, Weight

Kind = TypeVar("Kind", bound=Launch)

REACH = 64
"""How far a launch may move. Moving one keeps its operands alive for longer."""


class FusedCopy(NamedTuple):
    """A copy that was fused away: what `source` would have held is written to `target`."""

    source: Tensor
    target: Tensor


class LaunchList:
    """A launch keeps its position. One that is fused into another leaves a gap."""

    def __init__(self, planner: Planner, kept: Collection[Storage]) -> None:
        """`kept` are the storages that are read after the last launch."""
        self.planner = planner
        self.fused_copies: dict[Storage, FusedCopy] = {}
        demands = (getattr(launch, "demand", None) for launch in planner.worklist.launches)
        self._kept = {*kept, *(demand.indices.storage for demand in demands if demand)}
        in_loops = (launch for launch in planner.worklist.launches if launch.loop)
        self._kept.update(t.storage for launch in in_loops for t in launch.operands.values())
        self._slots: list[Launch | None] = list(planner.worklist.launches)
        self._readers: dict[Storage, set[int]] = defaultdict(set)
        self._writers: dict[Storage, set[int]] = defaultdict(set)
        self._entries: list[list[set[int]]] = [[] for _ in self._slots]
        for position, launch in enumerate(self._slots):
            self.replace(position, launch)

    def __iter__(self) -> Iterator[Launch]:
        return filter(None, self._slots)

    def __getitem__(self, position: int) -> Launch:
        launch = self._slots[position]
        assert launch is not None
        return launch

    def of_kind(self, kind: type[Kind], backwards: bool = False) -> Iterator[tuple[int, Kind]]:
        """The list may change while this runs."""
        positions = range(len(self._slots))
        for position in reversed(positions) if backwards else positions:
            if isinstance(launch := self._slots[position], kind):
                yield position, launch

    def replace(self, position: int, launch: Launch | None) -> None:
        for users in self._entries[position]:
            users.discard(position)
        self._slots[position] = launch
        self._entries[position] = self._uses(launch) if launch else []
        for users in self._entries[position]:
            users.add(position)

    def private_producer(self, storage: Storage, reader: int) -> int | None:
        """The launch that writes a storage only for `reader`, if it could wait until then."""
        if not isinstance(storage, Scratch) or storage in self._kept:
            return None
        if len(self._readers[storage]) != 1 or (writer := self.only_writer(storage)) is None:
            return None
        return writer if self.can_wait(writer, reader) else None

    def only_writer(self, storage: Storage) -> int | None:
        writers = self._writers[storage]
        return next(iter(writers)) if len(writers) == 1 else None

    def can_wait(self, position: int, until: int, partner: int | None = None) -> bool:
        """Whether a launch can run as part of a later one, along with `partner`."""
        if not 0 < until - position <= REACH:
            return False
        return self._is_free(position, range(position + 1, until + 1), (until, partner))

    def can_go_early(self, position: int, to: int) -> bool:
        return 0 < position - to <= REACH and self._is_free(position, range(to, position), ())

    def fits_bindings(self, launch: Launch, can_fail: bool) -> bool:
        """Whether the device has a binding for each operand, even if activations must share."""
        if len(launch.operands) < self.planner.limits.max_bindings:
            return True
        storages = [t.storage for t in launch.operands.values()]
        own = sum(not isinstance(storage, Scratch | SplatOrIota) for storage in storages)
        return 1 + own + can_fail <= self.planner.limits.max_bindings

    def _is_free(self, position: int, passed: range, readers: Collection[int | None]) -> bool:
        """Whether none that it passes writes its operands, and only `readers` read its results."""
        launch = self[position]
        outputs = launch.outputs
        for name, tensor in launch.operands.items():
            for other in self._writers.get(tensor.storage, ()):
                if other in passed:
                    return False
            for other in self._readers.get(tensor.storage, ()) if name in outputs else ():
                if other in passed and other not in readers:
                    return False
        return True

    def _uses(self, launch: Launch) -> list[set[int]]:
        """The sets of readers and writers that it belongs to. Nothing writes a weight."""
        outputs = launch.outputs
        return [
            (self._writers if name in outputs else self._readers)[tensor.storage]
            for name, tensor in launch.operands.items()
            if not isinstance(tensor.storage, (SplatOrIota, Weight))
        ]
