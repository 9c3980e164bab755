"""VK00 flatbuffer to `VkGraph`, with every index and size checked."""

import math

from serialization.dtypes import check_shape
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import ONLY_FIELD, Reader, Table, UnionSlot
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
from serialization.vk.schema import (
    IDENTIFIER,
    VkBytesSlot,
    VkCallSlot,
    VkGraphSlot,
    VkTensorSlot,
    VkValueKind,
)


def read_graph(source: ByteRange, inline_size: int) -> VkGraph:
    reader = Reader(source, IDENTIFIER, "Vulkan graph")
    root = reader.root
    graph = VkGraph(
        version=root.string(VkGraphSlot.VERSION),
        chain=[
            OperatorCall(
                call.scalar(VkCallSlot.NODE_ID, "I"),
                call.string(VkCallSlot.NAME),
                call.vector(VkCallSlot.ARGS, "i"),
            )
            for call in root.tables(VkGraphSlot.CHAIN, MAX_CALLS, "calls")
        ],
        values=[_value(value) for value in root.tables(VkGraphSlot.VALUES, MAX_VALUES, "values")],
        input_ids=list(root.vector(VkGraphSlot.INPUT_IDS, "I")),
        output_ids=list(root.vector(VkGraphSlot.OUTPUT_IDS, "I")),
        constants=[
            VkBytes(
                item.scalar(VkBytesSlot.OFFSET, "Q"),
                item.scalar(VkBytesSlot.LENGTH, "Q"),
                item.string(VkBytesSlot.NAMED_KEY),
            )
            for item in root.tables(VkGraphSlot.CONSTANTS, MAX_VALUES, "constants")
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
    kind = holder.scalar(UnionSlot.TAG, "B")
    if kind == VkValueKind.NULL:
        return None
    table = holder.required(UnionSlot.MEMBER, "a value")
    match kind:
        case VkValueKind.TENSOR:
            return _tensor(table)
        case VkValueKind.INT:
            return int(table.scalar(ONLY_FIELD, "q"))
        case VkValueKind.DOUBLE:
            return float(table.scalar(ONLY_FIELD, "d"))
        case VkValueKind.BOOL:
            return bool(table.scalar(ONLY_FIELD, "?"))
        case VkValueKind.INT_LIST:
            return IntList(table.vector(ONLY_FIELD, "q"))
        case VkValueKind.DOUBLE_LIST:
            return DoubleList(table.vector(ONLY_FIELD, "d"))
        case VkValueKind.BOOL_LIST:
            return BoolList(table.vector(ONLY_FIELD, "?"))
        case VkValueKind.VALUE_LIST:
            return ValueList(table.vector(ONLY_FIELD, "i"))
        case VkValueKind.STRING:
            return table.string(ONLY_FIELD)
        case VkValueKind.SYM_INT:
            return SymInt(table.scalar(ONLY_FIELD, "i"))
    raise holder.reader.error(f"a value has the unknown kind {kind}")


def _tensor(table: Table) -> VkTensor:
    codes = (
        table.scalar(VkTensorSlot.DATATYPE, "b"),
        table.scalar(VkTensorSlot.STAGING_DATATYPE, "b", VkDataType.UNSET),
    )
    try:
        datatype, staging = map(VkDataType, codes)
        itemsize = VK_SCALAR_TYPES[datatype].itemsize
    except (ValueError, KeyError):
        raise table.reader.error(f"a tensor has the unknown element types {codes}") from None
    dims = table.vector(VkTensorSlot.DIMS, "I")
    check_shape(table.reader, dims, itemsize)
    return VkTensor(
        datatype,
        dims,
        constant_id=table.scalar(VkTensorSlot.CONSTANT_ID, "i"),
        mem_obj_id=table.scalar(VkTensorSlot.MEM_OBJ_ID, "i"),
        storage_type=table.scalar(VkTensorSlot.STORAGE_TYPE, "B", DEFAULT_TAG),
        memory_layout=table.scalar(VkTensorSlot.MEMORY_LAYOUT, "B", DEFAULT_TAG),
        staging_datatype=staging,
    )


def _check_lists(reader: Reader, values: list[VkValue]) -> None:
    """Check that every list is shallow, finite and small, so that plain recursion can expand it."""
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
