"""A method's delegated calls, each with the place in the model that it came from."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from serialization import pte
from serialization.debug_info import MethodDebug, Operation, outline, read_debug
from serialization.model import Model, find_method
from serialization.vk.blocks import PLANES
from serialization.vk.graph import VkDataType, VkGraph, VkTensor
from serialization.vk.operator_names import canonical_name

CPU = -1
"""The `delegate` of an operator that runs outside the delegates."""

_QUANTISED = re.compile(r"q4gsw|qcs4w|q8|int8pack|_quantized|embedding_4bit")


@dataclass
class Call:
    delegate: int
    """The position of the instruction that runs its delegate."""
    index: int
    """Its position in the delegate's chain."""
    operator: str
    module: str | None = None
    """None if the file does not say."""
    source: str = ""
    handles: list[int] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    """The tensors among the delegate's values, by index."""
    writes: list[int] = field(default_factory=list)
    half: bool = False
    """Whether any of them is float16."""
    quantised: str | None = None
    """Its weights' type, from "int3" to "int8"."""


@dataclass
class HostCall:
    """An operator that runs on the CPU, or a delegate of another backend under that one's name."""

    position: int
    operator: str
    reads: list[int] = field(default_factory=list)
    """Among the method's own values, by index."""
    writes: list[int] = field(default_factory=list)


@dataclass
class CallTable:
    method: str
    wiring: str = ""
    """Equal for two files whose calls and values have the same numbers."""
    calls: list[Call] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    values: list[list[int]] = field(default_factory=list)
    """A delegate and a value's index, then the handle and the piece whose result it equals."""
    quantize: str | None = None
    group_size: int | None = None
    host_calls: list[HostCall] = field(default_factory=list)
    ports: list[list[int]] = field(default_factory=list)
    """A delegate and the index of an input or output, then the method's value that it is."""

    def by_place(self) -> dict[tuple[int, int], Call]:
        return {(call.delegate, call.index): call for call in self.calls}


def delegate_graphs(model: Model, method: pte.PteMethod) -> dict[int, VkGraph]:
    """The method's Vulkan graphs, by the position of each instruction that runs one."""
    return {at: model.graphs[blob].graph for at, blob in model.delegate_blobs(method).items()}


def call_table(model: Model, name: str) -> CallTable:
    method = find_method(model, name)
    debug, graphs = read_debug(model, method), delegate_graphs(model, method)
    return CallTable(
        name,
        " ".join(f"{position}:{outline(graph)}" for position, graph in graphs.items()),
        [
            _describe(position, index, graph, debug)
            for position, graph in graphs.items()
            for index in range(len(graph.chain))
        ],
        list(debug.operations.values()),
        [[position, *v] for position, info in debug.delegates.items() for v in info.values],
        debug.quantize,
        debug.group_size,
        list(_host_calls(method, graphs)),
        [
            [position, *port]
            for position, step in enumerate(method.instructions)
            if isinstance(step, pte.DelegateCall) and (graph := graphs.get(position))
            for port in zip(graph.input_ids + graph.output_ids, step.args, strict=False)
        ],
    )


def _host_calls(method: pte.PteMethod, graphs: Container[int]) -> Iterator[HostCall]:
    known = set(method.inputs)
    for position, step in enumerate(method.instructions):
        if isinstance(step, pte.KernelCall):
            reads, writes = _flat(method, step.args[:-1]), _flat(method, step.args[-1:])
            yield HostCall(position, method.operators[step.operator], reads, writes)
        elif isinstance(step, pte.DelegateCall) and position not in graphs:
            reads, writes = ([i for i in step.args if (i in known) == old] for old in (True, False))
            yield HostCall(position, method.delegates[step.delegate].backend, reads, writes)
        known.update(_flat(method, getattr(step, "args", ())))


def _flat(method: pte.PteMethod, args: tuple[int, ...]) -> list[int]:
    lists = (v.items if isinstance(v := method.values[i], pte.References) else (i,) for i in args)
    return [index for items in lists for index in items]


def _describe(position: int, index: int, graph: VkGraph, debug: MethodDebug) -> Call:
    name, args = graph.chain[index].name, graph.chain[index].args
    reads, writes = _tensors(graph, args[:-1]), _tensors(graph, args[-1:])
    types = {tensor.datatype for tensor in (reads | writes).values()}
    # Our own operators keep the prefix as their namespace.
    bare = canonical_name(name)
    operator = name if bare.count(".") == 1 and not bare.endswith(".int") else bare
    call = Call(position, index, operator, reads=list(reads), writes=list(writes))
    call.half = VkDataType.FLOAT16 in types
    if name.endswith("_blocks.default"):
        # The bits and the group size are its last two numbers.
        numbers = [value for at in args if type(value := graph.values[at]) is int]
        call.quantised = next((f"int{bits}" for bits in numbers[-2:-1] if bits in PLANES), None)
    elif _QUANTISED.search(name):
        packed = any(t.datatype == VkDataType.UINT8 and t.constant_id >= 0 for t in reads.values())
        call.quantised = "int4" if packed or "4" in name else "int8"
    if position in debug.delegates:
        handles = debug.delegates[position].handles[index]
        call.handles = [handle for handle in handles if handle in debug.operations]
    if call.handles:
        first = debug.operations[call.handles[0]]
        call.module, call.source = first.module, first.source
    return call


def _tensors(graph: VkGraph, args: tuple[int, ...]) -> dict[int, VkTensor]:
    values = {index: graph.values[index] for index in graph.leaves(args)}
    return {index: value for index, value in values.items() if isinstance(value, VkTensor)}
