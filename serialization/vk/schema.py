"""The slots of the fields in the Vulkan delegate's schema.fbs, and the tags of its values."""

from serialization.io.flatbuffer import Slots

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
