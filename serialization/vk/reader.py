"""VK00 flatbuffer to `VkGraph`, with every index and size checked."""

import math

from serialization.dtypes import check_shape
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import Reader, Table
from serialization.limits import MAX_CALLS, MAX_LIST_DEPTH, MAX_VALUES
from serialization.vk.graph import (
    DEFAULT_TAG,
    VK_SCALAR_TYPES,
    BoolList,
    DoubleList,
    IntList,
    OperatorCall,
    SymInt,
    ValueList,
    VkBytes,
    VkDataType,
    VkGraph,
    VkTensor,
    VkValue,
)


def read_graph(source: ByteRange, inline_size: int) -> VkGraph:
    reader = Reader(source, b"VK00", "Vulkan graph")
    root = reader.root
    graph = VkGraph(
        version=root.string(0),
        chain=[
            OperatorCall(call.scalar(0, "I"), call.string(1), call.vector(2, "i"))
            for call in root.tables(1, MAX_CALLS, "calls")
        ],
        values=[_value(value) for value in root.tables(2, MAX_VALUES, "values")],
        input_ids=list(root.vector(3, "I")),
        output_ids=list(root.vector(4, "I")),
        constants=[
            VkBytes(item.scalar(0, "Q"), item.scalar(1, "Q"), item.string(2))
            for item in root.tables(5, MAX_VALUES, "constants")
        ],
    )
    count = len(graph.values)
    reader.check_indices(graph.input_ids, count, "an input")
    reader.check_indices(graph.output_ids, count, "an output")
    for call in graph.chain:
        reader.check_indices(call.args, count, "a call's argument")
    _check_lists(reader, graph.values)
    _check_constants(reader, graph, inline_size)
    return graph


def _value(holder: Table) -> VkValue:
    kind = holder.scalar(0, "B")
    if kind == 1:
        return None
    table = holder.required(1, "a value")
    match kind:
        case 5:
            return _tensor(table)
        case 2:
            return int(table.scalar(0, "q"))
        case 3:
            return float(table.scalar(0, "d"))
        case 4:
            return bool(table.scalar(0, "?"))
        case 6:
            return IntList(table.vector(0, "q"))
        case 7:
            return DoubleList(table.vector(0, "d"))
        case 8:
            return BoolList(table.vector(0, "?"))
        case 9:
            return ValueList(table.vector(0, "i"))
        case 10:
            return table.string(0)
        case 11:
            return SymInt(table.scalar(0, "i"))
    raise holder.reader.error(f"a value has the unknown kind {kind}")


def _tensor(table: Table) -> VkTensor:
    codes = table.scalar(0, "b"), table.scalar(6, "b", VkDataType.UNSET)
    try:
        datatype, staging = map(VkDataType, codes)
        itemsize = VK_SCALAR_TYPES[datatype].itemsize
    except (ValueError, KeyError):
        raise table.reader.error(f"a tensor has the unknown element types {codes}") from None
    dims = table.vector(1, "I")
    check_shape(table.reader, dims, itemsize)
    return VkTensor(
        datatype,
        dims,
        constant_id=table.scalar(2, "i"),
        mem_obj_id=table.scalar(3, "i"),
        storage_type=table.scalar(4, "B", DEFAULT_TAG),
        memory_layout=table.scalar(5, "B", DEFAULT_TAG),
        staging_datatype=staging,
    )


def _check_lists(reader: Reader, values: list[VkValue]) -> None:
    """Afterwards a list can be expanded by plain recursion: it is shallow, finite and small."""
    lists = {i: value.items for i, value in enumerate(values) if isinstance(value, ValueList)}
    for items in lists.values():
        reader.check_indices(items, len(values), "a list")
    expanded: dict[int, int] = {}
    for _ in range(MAX_LIST_DEPTH):
        expanded |= {
            index: sum(expanded.get(item, 0) + 1 for item in items)
            for index, items in lists.items()
            if index not in expanded and all(i in expanded or i not in lists for i in items)
        }
    if len(expanded) < len(lists):
        raise reader.error(f"a list holds itself, or is nested deeper than {MAX_LIST_DEPTH}")
    if sum(expanded.values()) > 4 * MAX_VALUES:
        raise reader.error(f"its lists hold more than {4 * MAX_VALUES} items")


def _check_constants(reader: Reader, graph: VkGraph, inline_size: int) -> None:
    for constant in graph.constants:
        if not constant.named_key and constant.offset + constant.length > inline_size:
            raise reader.error(
                f"a constant needs {constant.length} bytes at offset {constant.offset}, "
                f"but the delegate holds {inline_size}"
            )
    for value in graph.values:
        if not isinstance(value, VkTensor) or value.constant_id < 0:
            continue
        reader.check_indices((value.constant_id,), len(graph.constants), "a constant tensor")
        needed = math.prod(value.dims) * VK_SCALAR_TYPES[value.datatype].itemsize
        # More is allowed: ExecuTorch's exporter stores a view's whole storage.
        if (stored := graph.constants[value.constant_id].length) < needed:
            raise reader.error(
                f"a constant of shape {list(value.dims)} needs {needed} bytes but has {stored}"
            )
