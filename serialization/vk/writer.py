"""`VkGraph` to VK00 flatbuffer.

Empty vectors and strings are always written: ExecuTorch's C++ runtime reads them unchecked.
"""

from flatbuffers import Builder

from serialization.io.flatbuffer import add_numbers, add_tables
from serialization.vk.graph import (
    DEFAULT_TAG,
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

_LISTS = {IntList: (6, "q"), DoubleList: (7, "d"), BoolList: (8, "?"), ValueList: (9, "i")}


def write_graph(graph: VkGraph) -> bytes:
    builder = Builder(1024)
    fields = [
        builder.CreateString(graph.version),
        add_tables(builder, [_call(builder, call) for call in graph.chain]),
        add_tables(builder, [_value(builder, value) for value in graph.values]),
        add_numbers(builder, "I", graph.input_ids),
        add_numbers(builder, "I", graph.output_ids),
        add_tables(builder, [_constant(builder, constant) for constant in graph.constants]),
        add_tables(builder, []),  # Custom shaders, which no runtime reads.
    ]
    builder.StartObject(len(fields))
    for slot, field in enumerate(fields):
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    builder.Finish(builder.EndObject(), b"VK00")
    return bytes(builder.Output())


def _call(builder: Builder, call: OperatorCall) -> int:
    name = builder.CreateSharedString(call.name)
    args = add_numbers(builder, "i", call.args)
    builder.StartObject(3)
    builder.PrependUint32Slot(0, call.node_id, 0)
    builder.PrependUOffsetTRelativeSlot(1, name, 0)
    builder.PrependUOffsetTRelativeSlot(2, args, 0)
    return int(builder.EndObject())


def _constant(builder: Builder, constant: VkBytes) -> int:
    key = builder.CreateSharedString(constant.named_key)
    builder.StartObject(3)
    builder.PrependUint64Slot(0, constant.offset, 0)
    builder.PrependUint64Slot(1, constant.length, 0)
    builder.PrependUOffsetTRelativeSlot(2, key, 0)
    return int(builder.EndObject())


def _value(builder: Builder, value: VkValue) -> int:
    kind = _start_member(builder, value)
    member = builder.EndObject()
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(1, member, 0)
    builder.PrependUint8Slot(0, kind, 0)
    return int(builder.EndObject())


def _start_member(builder: Builder, value: VkValue) -> int:
    """Fill the union member's table, leaving it open, and return its tag."""
    if isinstance(value, VkTensor):
        dims = add_numbers(builder, "I", value.dims)
        builder.StartObject(7)
        builder.PrependUOffsetTRelativeSlot(1, dims, 0)
        builder.PrependInt32Slot(2, value.constant_id, 0)
        builder.PrependInt32Slot(3, value.mem_obj_id, 0)
        builder.PrependInt8Slot(0, int(value.datatype), 0)
        builder.PrependUint8Slot(4, int(value.storage_type), DEFAULT_TAG)
        builder.PrependUint8Slot(5, int(value.memory_layout), DEFAULT_TAG)
        builder.PrependInt8Slot(6, int(value.staging_datatype), VkDataType.UNSET)
        return 5
    if isinstance(value, str | IntList | DoubleList | BoolList | ValueList):
        if isinstance(value, str):
            kind, target = 10, builder.CreateSharedString(value)
        else:
            kind, code = _LISTS[type(value)]
            target = add_numbers(builder, code, value.items)
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(0, target, 0)
        return kind
    builder.StartObject(1)
    match value:
        case None:
            return 1
        case bool():
            builder.PrependBoolSlot(0, value, False)
            return 4
        case int():
            builder.PrependInt64Slot(0, value, 0)
            return 2
        case float():
            # No default, or -0.0 would equal it and lose its sign.
            builder.PrependFloat64Slot(0, value, None)
            return 3
        case SymInt():
            builder.PrependInt32Slot(0, value.value, 0)
            return 11
    raise TypeError(f"a Vulkan graph cannot hold a {type(value).__name__}")
