"""How a kernel of ExecuTorch's C++ runtime is described, and the rules that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from serialization.vk.graph import VkDataType, VkTensor

BUFFER, TEXTURE = 0, 1
WIDTH_PACKED, CHANNELS_PACKED = 0, 2

BYTE = frozenset({VkDataType.BOOL, VkDataType.UINT8})
FLOAT = frozenset({VkDataType.FLOAT16, VkDataType.FLOAT32})
NUMBER = FLOAT | {VkDataType.INT32}
ANY = NUMBER | BYTE

# What the int4 kernels need a multiple of: a linear layer's outputs, and an embedding's width.
INT4_OUTPUT_STEP, INT4_EMBEDDING_STEP = 4, 32

HEAD_STEP = 4
"""In a buffer, cached attention reads a head in vectors of this many elements."""


@dataclass(frozen=True)
class Rule:
    """A form to avoid. `applies` takes the call's arguments and then its output."""

    reason: str
    applies: Callable[..., Any]
    stops: bool = True
    """False if the call runs, and differs only in precision or on unusual values."""
    when_resized: bool = False
    """The form is right as long as no size changes."""


@dataclass(frozen=True)
class StockKernel:
    slots: str
    """A letter for each argument. These hold the dtype that picks the shader: T a computed tensor,
    L a list of those, C a constant, E either; in lower case, they may be None. Then M is a
    computed bool mask, I computed int32 indices, Q a constant of another dtype, n may hold sizes
    that are known only at run time, and a dot may not."""
    dtypes: frozenset[VkDataType]
    rules: tuple[Rule, ...] = ()
    rank: int = 4
    """The highest rank in a buffer. A texture has at most four axes."""
    gives: VkDataType | None = None
    """The result's dtype, if it is not the operands'. UNSET leaves the matter to the rules."""
    channels_packed: bool = False
    """It needs a texture with four channels in each texel."""


def is_buffer(tensor: VkTensor) -> bool:
    return tensor.storage_type == BUFFER


def is_float(tensor: VkTensor) -> bool:
    return tensor.datatype in FLOAT


def _is_last(tensor: VkTensor, axes: Any) -> bool:
    return axes in (-1, len(tensor.dims) - 1, [-1], [len(tensor.dims) - 1])


def inexact(reason: str, applies: Callable[..., Any] = lambda x, *_: is_float(x)) -> Rule:
    return Rule(reason, applies, stops=False)


def resized(reason: str, applies: Callable[..., Any]) -> Rule:
    return Rule(f"{reason}, once a size changes", applies, when_resized=True)


NAN = inexact("it does not pass NaN on")
HALF_SUMS = inexact("it adds up in half", lambda x, *_: x.datatype == VkDataType.FLOAT16)
THROUGH_FLOAT = inexact("integers past 2**24 are rounded", lambda x, *_: not is_float(x))
WIDE_SCALAR = Rule(
    "its scalar does not fit int32",
    lambda x, number, _: not is_float(x) and type(number) is int and abs(number) >= 2**31,
)
UNROUNDED_SCALAR = inexact(
    "its scalar is not rounded to half", lambda x, *_: x.datatype == VkDataType.FLOAT16
)
LAST_AXIS = Rule(
    "in a buffer it reduces only the last axis",
    lambda x, axes, *_: is_buffer(x) and not _is_last(x, axes) and (axes or len(x.dims) != 1),
)
TWO_AXES = Rule(
    "in a texture it reduces at most two axes, and keeps them",
    lambda x, axes, keep, *_: not is_buffer(x) and (not keep or len(axes or x.dims) > 2),
)
BATCH_AXIS = Rule(
    "in a texture it cannot reduce the first of four axes, nor the second in a batch",
    lambda x, axes, *_: (
        not is_buffer(x)
        and len(x.dims) == 4
        and any(axis % 4 < 1 + (x.dims[0] > 1) for axis in axes or range(4))
    ),
)
CLAMPED = inexact("in a buffer its result is clamped to 65504", lambda x, *_: is_buffer(x))
HAS_AXES = Rule("it needs an axis", lambda x, *_: not x.dims)
ROWS = Rule("it needs a matrix or a batch of them", lambda x, *_: len(x.dims) < 2)
FLAT_BATCH = resized("it loses an axis at rank 4", lambda x, *_: len(x.dims) > 3)
PLAIN_WINDOW = Rule(
    "it needs a size, a stride and a padding for both axes",
    lambda x, *window: len(x.dims) < 3 or any(len(part) != 2 for part in window[:3]),
)


def fits_float(number: Any) -> bool:
    return type(number) is not int or abs(number) <= 2**24


def wraps(x: VkTensor, axis: int, start: Any, end: Any, *_: Any) -> bool:
    size = x.dims[axis]
    return any(type(at) is int and size < abs(at) < 2**63 - 1 for at in (start, end))


def casts(source: VkTensor, target: VkTensor) -> bool:
    same = source.datatype == target.datatype
    return same or (source.datatype in ANY and target.datatype in NUMBER)


@dataclass(frozen=True)
class _Convolution:
    """The arguments of a convolution, and which of the runtime's kernels takes it."""

    x: VkTensor
    weight: tuple[int, ...]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    groups: int

    @property
    def planar(self) -> bool:
        return len(self.x.dims) == 4

    @property
    def depthwise(self) -> bool:
        return self.planar and not self.transposed and self.weight[:2] == (self.groups, 1)

    @property
    def untiled(self) -> bool:
        return self.depthwise and self.weight[2:] not in ((3, 3), (5, 5))

    @property
    def mixes_groups(self) -> bool:
        if self.groups == 1 or self.depthwise or not self.planar:
            return False
        whole_texels = self.weight[1] % 4 == 0 and self.weight[0] // self.groups % 4 == 0
        return self.transposed or self.weight[2:] == (1, 1) or not whole_texels


def _convolution(reason: str, applies: Callable[[_Convolution], Any]) -> Rule:
    def unpack(x: Any, weight: Any, _: Any, *args: Any) -> Any:
        stride, padding, dilation, transposed, _, groups = args[:6]
        return applies(_Convolution(x, weight.dims, stride, padding, dilation, transposed, groups))

    return Rule(reason, unpack)


CONVOLUTION = (
    _convolution("it needs one or two spatial axes", lambda c: len(c.x.dims) not in (3, 4)),
    _convolution("it needs a texture", lambda c: is_buffer(c.x)),
    _convolution(
        "it needs a channels-packed texture",
        lambda c: c.planar and c.x.memory_layout != CHANNELS_PACKED,
    ),
    _convolution("it takes no batch", lambda c: c.planar and c.x.dims[0] > 1),
    _convolution(
        "it transposes only in 2D, without dilation",
        lambda c: c.transposed and (not c.planar or set(c.dilation) != {1}),
    ),
    _convolution("it mixes up these groups", lambda c: c.mixes_groups),
    _convolution(
        "a strided or dilated depthwise kernel must be 3x3 or 5x5",
        lambda c: c.untiled and c.stride != c.dilation,
    ),
    _convolution(
        "a padded depthwise kernel other than 3x3 or 5x5 is wrong in the last columns",
        lambda c: c.untiled and c.padding[-1] > 0,
    ),
    HALF_SUMS,
)


def scales_whole(x: VkTensor, result: VkTensor) -> bool:
    return all(new % old == 0 for old, new in zip(x.dims[2:], result.dims[2:], strict=True))


def _scales_inexactly(x: VkTensor, *args: Any) -> bool:
    factors, result = args[-2:]
    scaled = factors and [size * factor for size, factor in zip(x.dims[2:], factors, strict=True)]
    return bool(factors) and scaled != list(result.dims[2:])


UPSAMPLE = (
    Rule("its scale factors must give whole sizes", _scales_inexactly),
    resized("it keeps its first scale", lambda x, size, *_: size is not None),
)
