"""A Vulkan delegate's blob: the VH00 header, the VK00 graph, then any inline constants.

The enums are the slots of the fields in its schema.fbs, and the tags of its values.
"""

import math
import struct

from flatbuffers import Builder

from serialization.dtypes import check_shape
from serialization.errors import FormatError
from serialization.io.byte_range import ByteRange
from serialization.io.flatbuffer import (
    ONLY_FIELD,
    Reader,
    Slots,
    Table,
    UnionSlot,
    add_numbers,
    add_tables,
)
from serialization.limits import MAX_CALLS, MAX_LIST_DEPTH, MAX_VALUES
from serialization.segments import ALIGNMENT, align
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

IDENTIFIER = b"VK00"


class VkGraphSlot(Slots):
    VERSION = 0
    CHAIN = 1
    VALUES = 2
    INPUT_IDS = 3
    OUTPUT_IDS = 4
    CONSTANTS = 5
    SHADERS = 6


class VkCallSlot(Slots):
    NODE_ID = 0
    NAME = 1
    ARGS = 2


class VkBytesSlot(Slots):
    OFFSET = 0
    LENGTH = 1
    NAMED_KEY = 2


class VkTensorSlot(Slots):
    DATATYPE = 0
    DIMS = 1
    CONSTANT_ID = 2
    MEM_OBJ_ID = 3
    STORAGE_TYPE = 4
    MEMORY_LAYOUT = 5
    STAGING_DATATYPE = 6


class VkValueKind:
    NULL = 1
    INT = 2
    DOUBLE = 3
    BOOL = 4
    TENSOR = 5
    INT_LIST = 6
    DOUBLE_LIST = 7
    BOOL_LIST = 8
    VALUE_LIST = 9
    STRING = 10
    SYM_INT = 11


_LISTS = {
    IntList: (VkValueKind.INT_LIST, "q"),
    DoubleList: (VkValueKind.DOUBLE_LIST, "d"),
    BoolList: (VkValueKind.BOOL_LIST, "?"),
    ValueList: (VkValueKind.VALUE_LIST, "i"),
}


def read_graph(source: ByteRange, inline_size: int) -> VkGraph:
    """Decode a VK00 flatbuffer, with every index and size checked."""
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
        values=[
            _read_value(value) for value in root.tables(VkGraphSlot.VALUES, MAX_VALUES, "values")
        ],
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


def _read_value(holder: Table) -> VkValue:
    kind = holder.scalar(UnionSlot.TAG, "B")
    if kind == VkValueKind.NULL:
        return None
    table = holder.required(UnionSlot.MEMBER, "a value")
    match kind:
        case VkValueKind.TENSOR:
            return _read_tensor(table)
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


def _read_tensor(table: Table) -> VkTensor:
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


def write_graph(graph: VkGraph) -> bytes:
    """Encode a graph as a VK00 flatbuffer.

    Empty vectors and strings are always written: ExecuTorch's C++ runtime reads them unchecked.
    """
    builder = Builder(1024)
    fields = {
        VkGraphSlot.VERSION: builder.CreateString(graph.version),
        VkGraphSlot.CHAIN: add_tables(
            builder, [_write_call(builder, call) for call in graph.chain]
        ),
        VkGraphSlot.VALUES: add_tables(
            builder, [_write_value(builder, value) for value in graph.values]
        ),
        VkGraphSlot.INPUT_IDS: add_numbers(builder, "I", graph.input_ids),
        VkGraphSlot.OUTPUT_IDS: add_numbers(builder, "I", graph.output_ids),
        VkGraphSlot.CONSTANTS: add_tables(
            builder, [_write_constant(builder, constant) for constant in graph.constants]
        ),
        VkGraphSlot.SHADERS: add_tables(builder, []),  # No runtime reads them.
    }
    builder.StartObject(len(fields))
    for slot, field in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    return bytes(builder.Output())


def _write_call(builder: Builder, call: OperatorCall) -> int:
    name = builder.CreateSharedString(call.name)
    args = add_numbers(builder, "i", call.args)
    builder.StartObject(VkCallSlot.count())
    builder.PrependUint32Slot(VkCallSlot.NODE_ID, call.node_id, 0)
    builder.PrependUOffsetTRelativeSlot(VkCallSlot.NAME, name, 0)
    builder.PrependUOffsetTRelativeSlot(VkCallSlot.ARGS, args, 0)
    return int(builder.EndObject())


def _write_constant(builder: Builder, constant: VkBytes) -> int:
    key = builder.CreateSharedString(constant.named_key)
    builder.StartObject(VkBytesSlot.count())
    builder.PrependUint64Slot(VkBytesSlot.OFFSET, constant.offset, 0)
    builder.PrependUint64Slot(VkBytesSlot.LENGTH, constant.length, 0)
    builder.PrependUOffsetTRelativeSlot(VkBytesSlot.NAMED_KEY, key, 0)
    return int(builder.EndObject())


def _write_value(builder: Builder, value: VkValue) -> int:
    kind = _start_member(builder, value)
    member = builder.EndObject()
    builder.StartObject(UnionSlot.count())
    builder.PrependUOffsetTRelativeSlot(UnionSlot.MEMBER, member, 0)
    builder.PrependUint8Slot(UnionSlot.TAG, kind, 0)
    return int(builder.EndObject())


def _start_member(builder: Builder, value: VkValue) -> int:
    """Fill the union member's table, leaving it open, and return its tag."""
    if isinstance(value, VkTensor):
        dims = add_numbers(builder, "I", value.dims)
        builder.StartObject(VkTensorSlot.count())
        builder.PrependUOffsetTRelativeSlot(VkTensorSlot.DIMS, dims, 0)
        builder.PrependInt32Slot(VkTensorSlot.CONSTANT_ID, value.constant_id, 0)
        builder.PrependInt32Slot(VkTensorSlot.MEM_OBJ_ID, value.mem_obj_id, 0)
        builder.PrependInt8Slot(VkTensorSlot.DATATYPE, int(value.datatype), 0)
        builder.PrependUint8Slot(VkTensorSlot.STORAGE_TYPE, int(value.storage_type), DEFAULT_TAG)
        builder.PrependUint8Slot(VkTensorSlot.MEMORY_LAYOUT, int(value.memory_layout), DEFAULT_TAG)
        builder.PrependInt8Slot(
            VkTensorSlot.STAGING_DATATYPE, int(value.staging_datatype), VkDataType.UNSET
        )
        return VkValueKind.TENSOR
    if isinstance(value, str | IntList | DoubleList | BoolList | ValueList):
        if isinstance(value, str):
            kind, target = VkValueKind.STRING, builder.CreateSharedString(value)
        else:
            kind, code = _LISTS[type(value)]
            target = add_numbers(builder, code, value.items)
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(ONLY_FIELD, target, 0)
        return kind
    builder.StartObject(1)
    match value:
        case None:
            return VkValueKind.NULL
        case bool():
            builder.PrependBoolSlot(ONLY_FIELD, value, False)
            return VkValueKind.BOOL
        case int():
            builder.PrependInt64Slot(ONLY_FIELD, value, 0)
            return VkValueKind.INT
        case float():
            # No default, or -0.0 would equal it and lose its sign.
            builder.PrependFloat64Slot(ONLY_FIELD, value, None)
            return VkValueKind.DOUBLE
        case SymInt():
            builder.PrependInt32Slot(ONLY_FIELD, value.value, 0)
            return VkValueKind.SYM_INT
    raise TypeError(f"a Vulkan graph cannot hold a {type(value).__name__}")


BACKEND_ID = "VulkanBackend"
EMBEDDED_BACKEND_ID = "VkpteBackend"
"""Of the same blobs, in a file that also holds their plans for the C player."""
BACKEND_IDS = frozenset({BACKEND_ID, EMBEDDED_BACKEND_ID})

# Magic, header size, graph offset and size, inline offset and size.
_HEADER = struct.Struct("<4x4sHIIIQ")
_MAGIC = b"VH00"


def write_delegate(graph: VkGraph, inline: bytes = b"") -> bytes:
    return write_delegate_head(graph, len(inline)) + inline + bytes(-len(inline) % ALIGNMENT)


def write_delegate_head(graph: VkGraph, inline_size: int) -> bytes:
    """All of the blob that comes before its inline constants.

    The enums are the slots of the fields in its schema.fbs, and the tags of its values.
    """
    table = write_graph(graph)
    start = align(_HEADER.size)
    end = align(start + len(table))
    header = _HEADER.pack(_MAGIC, _HEADER.size, start, len(table), end, inline_size)
    return (header.ljust(start, b"\0") + table).ljust(end, b"\0")


def read_delegate(blob: ByteRange) -> tuple[VkGraph, ByteRange]:
    """The graph, and the range of its inline constants, which is not read."""
    header = blob.slice(0, _HEADER.size, "a Vulkan delegate's header").read()
    magic, size, graph_offset, graph_size, inline_offset, inline_size = _HEADER.unpack(header)
    if magic != _MAGIC or size != _HEADER.size:
        raise FormatError(
            f"{blob.origin}: a Vulkan delegate has a {size}-byte {magic!r} header, not a "
            f"{_HEADER.size}-byte {_MAGIC!r} one; the file is damaged or needs a newer vkpte"
        )
    inline = blob.slice(inline_offset, inline_size, "a Vulkan delegate's constants")
    return read_graph(blob.slice(graph_offset, graph_size, "a Vulkan graph"), inline.size), inline
