"""`VkGraph` to VK00 flatbuffer.

Empty vectors and strings are always written: ExecuTorch's C++ runtime reads them unchecked.
"""

from flatbuffers import Builder

from serialization.io.flatbuffer import ONLY_FIELD, UnionSlot, add_numbers, add_tables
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
from serialization.vk.schema import (
    IDENTIFIER,
    VkBytesSlot,
    VkCallSlot,
    VkGraphSlot,
    VkTensorSlot,
    VkValueKind,
)

_LISTS = {
    IntList: (VkValueKind.INT_LIST, "q"),
    DoubleList: (VkValueKind.DOUBLE_LIST, "d"),
    BoolList: (VkValueKind.BOOL_LIST, "?"),
    ValueList: (VkValueKind.VALUE_LIST, "i"),
}


def write_graph(graph: VkGraph) -> bytes:
    builder = Builder(1024)
    fields = {
        VkGraphSlot.VERSION: builder.CreateString(graph.version),
        VkGraphSlot.CHAIN: add_tables(builder, [_call(builder, call) for call in graph.chain]),
        VkGraphSlot.VALUES: add_tables(builder, [_value(builder, value) for value in graph.values]),
        VkGraphSlot.INPUT_IDS: add_numbers(builder, "I", graph.input_ids),
        VkGraphSlot.OUTPUT_IDS: add_numbers(builder, "I", graph.output_ids),
        VkGraphSlot.CONSTANTS: add_tables(
            builder, [_constant(builder, constant) for constant in graph.constants]
        ),
        VkGraphSlot.SHADERS: add_tables(builder, []),  # No runtime reads them.
    }
    builder.StartObject(len(fields))
    for slot, field in fields.items():
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    return bytes(builder.Output())


def _call(builder: Builder, call: OperatorCall) -> int:
    name = builder.CreateSharedString(call.name)
    args = add_numbers(builder, "i", call.args)
    builder.StartObject(VkCallSlot.count())
    builder.PrependUint32Slot(VkCallSlot.NODE_ID, call.node_id, 0)
    builder.PrependUOffsetTRelativeSlot(VkCallSlot.NAME, name, 0)
    builder.PrependUOffsetTRelativeSlot(VkCallSlot.ARGS, args, 0)
    return int(builder.EndObject())


def _constant(builder: Builder, constant: VkBytes) -> int:
    key = builder.CreateSharedString(constant.named_key)
    builder.StartObject(VkBytesSlot.count())
    builder.PrependUint64Slot(VkBytesSlot.OFFSET, constant.offset, 0)
    builder.PrependUint64Slot(VkBytesSlot.LENGTH, constant.length, 0)
    builder.PrependUOffsetTRelativeSlot(VkBytesSlot.NAMED_KEY, key, 0)
    return int(builder.EndObject())


def _value(builder: Builder, value: VkValue) -> int:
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
