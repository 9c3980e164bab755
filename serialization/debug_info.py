"""The named object that ties a file's delegate calls to the model that they came from.

It is compressed JSON behind a magic number. Only the debugging tools and error messages read it.
"""

import dataclasses
import hashlib
import json
import zlib
from dataclasses import dataclass, field

from serialization import pte
from serialization.errors import FormatError, VkpteError
from serialization.io.records import JsonRecord
from serialization.limits import MAX_METADATA_BYTES
from serialization.model import Model
from serialization.vk.graph import VkGraph
from serialization.vk.operator_names import CHECK

CALIBRATED = "calibrated"
"""As `quantize`, it says that the stored codes do not follow from the model's weights alone."""
DEBUG_KEY = "vkpte/debug"
"""Where `export()` puts it. A partitioner adds one for each partition, under its SHA256."""

_MAGIC = b"vkptedbg"


@dataclass
class Operation:
    """One node of the traced model, before decomposition."""

    handle: int
    module: str = ""
    operator: str = ""
    source: str = ""
    pieces: list[str] = field(default_factory=list)
    """The operator of each node that it was decomposed into, and that gives a tensor."""
    checksum: int | None = None
    """The checksum of its parameters, if they were folded into another module's call."""


@dataclass
class DelegateInfo:
    digest: str
    """The SHA256 of the delegate's blob."""
    outline: str
    """A digest of the graph's wiring alone, which still finds a delegate whose blob was edited."""
    handles: list[list[int]] = field(default_factory=list)
    """The debug handles of each call. The first is that of the operation it is named after."""
    values: list[list[int]] = field(default_factory=list)
    """A value's index, then the handle and the piece whose result it equals."""


@dataclass
class MethodOperations:
    name: str | None = None
    """The method's name, or None if ExecuTorch did not tell it to the backend."""
    operations: list[Operation] = field(default_factory=list)
    delegates: list[DelegateInfo] = field(default_factory=list)


@dataclass
class DebugInfo(JsonRecord):
    NOUN = "debug information"

    methods: list[MethodOperations] = field(default_factory=list)
    quantize: str | None = None
    group_size: int | None = None

    def validate(self) -> None:
        if any(len(v) != 3 for m in self.methods for d in m.delegates for v in d.values):
            raise ValueError("a value is not three numbers")

    def to_bytes(self) -> bytes:
        return _MAGIC + zlib.compress(super().to_bytes())

    @classmethod
    def from_bytes(cls, data: bytes, origin: str = "<bytes>") -> "DebugInfo":
        try:
            text = zlib.decompressobj().decompress(data[len(_MAGIC) :], MAX_METADATA_BYTES)
        except zlib.error as error:
            raise FormatError(f"{origin}: damaged {cls.NOUN}: {error}") from None
        return super().from_bytes(text, origin)


def outline(graph: VkGraph) -> str:
    wiring = [graph.input_ids, graph.output_ids, [call.args[-1:] for call in graph.chain]]
    return hashlib.sha256(json.dumps(wiring).encode()).hexdigest()[:16]


def debug_keys(model: Model) -> list[str]:
    """The keys of the file's debug objects."""
    return [
        key
        for key, blob in model.program.named_data.items()
        if key == DEBUG_KEY
        or (key not in model.needed and blob.slice(0, min(blob.size, len(_MAGIC))).read() == _MAGIC)
    ]


@dataclass
class MethodDebug:
    """What a file's debug objects say about one method. Empty for a stripped or stock file."""

    operations: dict[int, Operation] = field(default_factory=dict)
    """The operations by debug handle."""
    delegates: dict[int, DelegateInfo] = field(default_factory=dict)
    """Keyed by the position of the calling instruction, since equal partitions share a delegate."""
    quantize: str | None = None
    group_size: int | None = None


def read_debug(model: Model, method: pte.PteMethod) -> MethodDebug:
    found, parts = MethodDebug(), list[MethodOperations]()
    for key in debug_keys(model):
        info = DebugInfo.from_bytes(model.program.named_data[key].read(), model.origin)
        own = [part for part in info.methods if part.name in (None, method.name)]
        if own and info.quantize:
            found.quantize, found.group_size = info.quantize, info.group_size
        parts += own
    parts.sort(key=lambda part: max((op.handle for op in part.operations), default=0))
    unclaimed = [(part, delegate) for part in parts for delegate in part.delegates]

    blobs, owners = model.delegate_blobs(method), {}
    for exact in (True, False):
        for position, blob in blobs.items():
            if position in owners or not unclaimed:
                continue
            graph = model.graphs[blob].graph
            wanted = blob.sha256() if exact else outline(graph)
            for index, (_, item) in enumerate(unclaimed):
                suits = len(item.handles) == len(graph.chain)
                if suits and wanted == (item.digest if exact else item.outline):
                    owners[position] = unclaimed.pop(index)
                    break

    # An operation's pieces may lie in several partitions, each with its own object.
    offsets: dict[int, dict[int, int]] = {}
    for position, (part, delegate) in sorted(owners.items()):
        if id(part) not in offsets:
            offsets[id(part)] = {op.handle: _add(found.operations, op) for op in part.operations}
        shift = offsets[id(part)]
        values = [[v, h, piece + shift[h]] for v, h, piece in delegate.values if h in shift]
        found.delegates[position] = dataclasses.replace(delegate, values=values)
    found.operations = dict(sorted(found.operations.items()))
    return found


def layer_of(model: Model, method: pte.PteMethod, delegate: int, call: int) -> str:
    """Where a call came from, such as "layer 'mlp.0' (model.py:12)"; empty if it is unknown.

    For one of the model's own checks, the text also quotes the model's message.
    """
    layer = _source_layer(model, method, delegate, call)
    graph = model.graphs[method.delegates[delegate].blob].graph
    name, args = graph.chain[call].name, graph.chain[call].args
    if name != CHECK or len(args) != 3:
        return layer
    return describe_check(str(graph.values[args[1]]), layer)


def describe_check(message: str, layer: str) -> str:
    """Names one of the model's own checks. The message and the layer may be empty."""
    parts = "the model's check", message and repr(message), layer and f"at {layer}"
    return " ".join(filter(None, parts))


def _source_layer(model: Model, method: pte.PteMethod, delegate: int, call: int) -> str:
    try:
        debug = read_debug(model, method)
    except VkpteError:
        return ""  # The error that is being described matters more.
    found = (
        debug.operations[handle]
        for position, info in debug.delegates.items()
        if getattr(method.instructions[position], "delegate", None) == delegate
        for handle in info.handles[call]
        if handle in debug.operations
    )
    operation = next(found, Operation(0))
    if operation.module and operation.source:
        return f"layer {operation.module!r} ({operation.source})"
    return f"layer {operation.module!r}" if operation.module else operation.source


def _add(operations: dict[int, Operation], operation: Operation) -> int:
    """Returns how many of its pieces were known before."""
    known = operations.setdefault(operation.handle, dataclasses.replace(operation, pieces=[]))
    known.pieces += operation.pieces
    return len(known.pieces) - len(operation.pieces)
