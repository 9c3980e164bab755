"""The slots of the fields that vkpte uses in ExecuTorch's program.fbs, and its enumerations.

A flatbuffer table's fields are numbered in the order of their declaration. A union takes two
slots: its tag, then its table.
"""

from serialization.io.flatbuffer import Slots


class ProgramSlot(Slots):
    VERSION = 0
    METHODS = 1
    INLINE_CONSTANTS = 2
    INLINE_DELEGATES = 3
    SEGMENTS = 4
    CONSTANT_OFFSETS = 5
    MUTABLE_OFFSETS = 6
    NAMED_DATA = 7


class OffsetsSlot(Slots):
    """SubsegmentOffsets: where the tensors lie in one segment."""

    SEGMENT = 0
    OFFSETS = 1


class MethodSlot(Slots):
    """ExecutionPlan."""

    NAME = 0
    VALUES = 2
    INPUTS = 3
    OUTPUTS = 4
    CHAINS = 5
    OPERATORS = 6
    DELEGATES = 7
    ARENA_SIZES = 8


class ChainSlot(Slots):
    INSTRUCTIONS = 2


class OperatorSlot(Slots):
    NAME = 0
    OVERLOAD = 1


class ValueKind:
    """KernelTypes: the tag of an EValue."""

    NULL = 1
    INT = 2
    BOOL = 3
    DOUBLE = 4
    TENSOR = 5
    STRING = 6
    INT_LIST = 7
    DOUBLE_LIST = 8
    BOOL_LIST = 9
    TENSOR_LIST = 10
    OPTIONAL_TENSOR_LIST = 11


class TensorSlot(Slots):
    SCALAR_TYPE = 0
    STORAGE_OFFSET = 1
    SIZES = 2
    DIM_ORDER = 3
    DATA_INDEX = 5
    ALLOCATION = 6
    DYNAMISM = 8
    EXTRA = 9


class Dynamism:
    STATIC = 0
    BOUNDED = 1
    UNBOUNDED = 2


class AllocationSlot(Slots):
    ARENA = 0
    OFFSET_LOW = 1
    OFFSET_HIGH = 2


class ExtraSlot(Slots):
    """ExtraTensorInfo."""

    MUTABLE_GROUP = 0
    NAME = 1
    LOCATION = 2


EXTERNAL = 1
"""The location of a tensor whose bytes are named data."""


class InstructionKind:
    KERNEL_CALL = 1
    DELEGATE_CALL = 2
    MOVE = 3
    JUMP_FALSE = 4
    FREE = 5


class InstructionSlot(Slots):
    """Every kind of instruction has an index, and all but a free have one more field."""

    INDEX = 0
    OPERAND = 1
    """The arguments of a call, the target of a move, or the destination of a jump."""


class DelegateSlot(Slots):
    BACKEND = 0
    BLOB = 1
    SPECS = 2


class SpecSlot(Slots):
    """CompileSpec."""

    KEY = 0
    VALUE = 1


class BlobSlot(Slots):
    """BackendDelegateDataReference."""

    IN_SEGMENT = 0
    INDEX = 1
