"""The forms in which ExecuTorch's C++ runtime computes each of its operators correctly.

Every line is a fact about that runtime at `stock_operators.REVISION`: a shader that exists only
for some dtypes, an argument that it ignores, or a case in which it answers wrongly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from serialization.vk_graph import VkDataType, VkTensor

BUFFER, TEXTURE = 0, 1
WIDTH_PACKED, CHANNELS_PACKED = 0, 2

_BYTE = frozenset({VkDataType.BOOL, VkDataType.UINT8})
_FLOAT = frozenset({VkDataType.FLOAT16, VkDataType.FLOAT32})
_NUMBER = _FLOAT | {VkDataType.INT32}
_ANY = _NUMBER | _BYTE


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
class Kernel:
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


def _is_float(tensor: VkTensor) -> bool:
    return tensor.datatype in _FLOAT


def _is_last(tensor: VkTensor, axes: Any) -> bool:
    return axes in (-1, len(tensor.dims) - 1, [-1], [len(tensor.dims) - 1])


def _inexact(reason: str, applies: Callable[..., Any] = lambda x, *_: _is_float(x)) -> Rule:
    return Rule(reason, applies, stops=False)


def _resized(reason: str, applies: Callable[..., Any]) -> Rule:
    return Rule(f"{reason}, once a size changes", applies, when_resized=True)


_NAN = _inexact("it does not pass NaN on")
_HALF_SUMS = _inexact("it adds up in half", lambda x, *_: x.datatype == VkDataType.FLOAT16)
_THROUGH_FLOAT = _inexact("integers past 2**24 are rounded", lambda x, *_: not _is_float(x))
_WIDE_SCALAR = Rule(
    "its scalar does not fit int32",
    lambda x, number, _: not _is_float(x) and type(number) is int and abs(number) >= 2**31,
)
_UNROUNDED_SCALAR = _inexact(
    "its scalar is not rounded to half", lambda x, *_: x.datatype == VkDataType.FLOAT16
)
_LAST_AXIS = Rule(
    "in a buffer it reduces only the last axis",
    lambda x, axes, *_: is_buffer(x) and not _is_last(x, axes) and (axes or len(x.dims) != 1),
)
_TWO_AXES = Rule(
    "in a texture it reduces at most two axes, and keeps them",
    lambda x, axes, keep, *_: not is_buffer(x) and (not keep or len(axes or x.dims) > 2),
)
_CLAMPED = _inexact("in a buffer its result is clamped to 65504", lambda x, *_: is_buffer(x))
_HAS_AXES = Rule("it needs an axis", lambda x, *_: not x.dims)
_ROWS = Rule("it needs a matrix or a batch of them", lambda x, *_: len(x.dims) < 2)
_FLAT_BATCH = _resized("it loses an axis at rank 4", lambda x, *_: len(x.dims) > 3)
_PLAIN_WINDOW = Rule(
    "it needs a size, a stride and a padding for both axes",
    lambda x, *window: len(x.dims) < 3 or any(len(part) != 2 for part in window[:3]),
)


def _fits_float(number: Any) -> bool:
    return type(number) is not int or abs(number) <= 2**24


def _wraps(x: VkTensor, axis: int, start: Any, end: Any, *_: Any) -> bool:
    size = x.dims[axis]
    return any(type(at) is int and size < abs(at) < 2**63 - 1 for at in (start, end))


def _casts(source: VkTensor, target: VkTensor) -> bool:
    same = source.datatype == target.datatype
    return same or (source.datatype in _ANY and target.datatype in _NUMBER)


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


_CONVOLUTION = (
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
    _HALF_SUMS,
)


def _scales_whole(x: VkTensor, result: VkTensor) -> bool:
    return all(new % old == 0 for old, new in zip(x.dims[2:], result.dims[2:], strict=True))


def _scales_inexactly(x: VkTensor, *args: Any) -> bool:
    factors, result = args[-2:]
    scaled = factors and [size * factor for size, factor in zip(x.dims[2:], factors, strict=True)]
    return bool(factors) and scaled != list(result.dims[2:])


_UPSAMPLE = (
    Rule("its scale factors must give whole sizes", _scales_inexactly),
    _resized("it keeps its first scale", lambda x, size, *_: size is not None),
)

_SPECIFIC: dict[str, Kernel] = {
    "abs cos exp neg round rsqrt sigmoid sin sqrt tan log10 hardswish": Kernel("T", _FLOAT),
    "relu relu6": Kernel("T", _NUMBER, (_NAN, _THROUGH_FLOAT)),
    "tanh": Kernel("T", _FLOAT, (_NAN,)),
    "hardsigmoid": Kernel("T", _FLOAT, (_inexact("an infinity gives NaN"),)),
    "leaky_relu hardshrink": Kernel("T.", _FLOAT),
    "clamp hardtanh": Kernel("T..", _NUMBER, (_NAN, _THROUGH_FLOAT)),
    "gelu": Kernel(
        "T.", _FLOAT, (_inexact("it always uses the tanh form", lambda _, a, __: a != "tanh"),)
    ),
    "bitwise_not": Kernel("T", frozenset({VkDataType.BOOL})),
    "add.Tensor sub.Tensor": Kernel(
        "EE.",
        _NUMBER,
        (Rule("its alpha is rounded to a float", lambda *args: not _fits_float(args[2])),),
        rank=8,
    ),
    "mul.Tensor": Kernel("EE", _NUMBER, rank=8),
    "div.Tensor": Kernel("EE", _FLOAT, rank=8),
    "div.Tensor_mode": Kernel(
        "EE.",
        _NUMBER,
        (
            Rule("it always rounds down", lambda *args: args[2] != "floor"),
            Rule("it rounds integers towards zero", lambda x, *_: not _is_float(x)),
            _inexact("it floors a rounded quotient"),
        ),
        rank=8,
    ),
    "minimum": Kernel("EE", _NUMBER, (_NAN,), rank=8),
    "pow.Tensor_Tensor": Kernel(
        "EE", _NUMBER, (_inexact("a negative base gives NaN"), _THROUGH_FLOAT), rank=8
    ),
    "pow.Tensor_Scalar": Kernel(
        "T.",
        _NUMBER,
        (
            _THROUGH_FLOAT,
            _inexact(
                "it is wrong for a base that is not positive",
                lambda _, power, __: power < 0 or power % 1,
            ),
        ),
        rank=8,
    ),
    "eq.Tensor": Kernel(
        "EE", _FLOAT, (_inexact("floats within 1e-5 count as equal"),), 8, VkDataType.BOOL
    ),
    "lt.Tensor le.Tensor gt.Tensor ge.Tensor": Kernel("EE", _NUMBER, (), 8, VkDataType.BOOL),
    "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar": Kernel(
        "T.", _NUMBER, (_WIDE_SCALAR, _UNROUNDED_SCALAR), 8, VkDataType.BOOL
    ),
    "bitwise_and.Tensor bitwise_or.Tensor": Kernel("EE", _BYTE, rank=8),
    "logical_and logical_or": Kernel("EE", frozenset({VkDataType.BOOL}), rank=8),
    "where.self": Kernel(
        "MTT",
        _FLOAT,
        (
            _resized(
                "it misaligns operands of rising rank",
                lambda *args: any(
                    0 < max(len(x.dims) for x in args[:at]) < len(args[at].dims) for at in (1, 2)
                ),
            ),
        ),
        rank=8,
    ),
    "_to_copy": Kernel(
        "T......",
        _ANY,
        (
            Rule("it has no such cast", lambda x, *args: not _casts(x, args[-1])),
            Rule(
                "it casts between floats only in a texture",
                lambda x, *args: (
                    is_buffer(x)
                    and (x.datatype == args[-1].datatype or (_is_float(x) and _is_float(args[-1])))
                ),
            ),
        ),
        8,
        VkDataType.UNSET,
    ),
    "dim_order_ops._to_dim_order_copy": Kernel(
        "T......",
        _ANY,
        (
            Rule("it has no such cast", lambda x, *args: not _casts(x, args[-1])),
            Rule("it needs a buffer", lambda x, *_: not is_buffer(x)),
        ),
        8,
        VkDataType.UNSET,
    ),
    "et_vk.prepack": Kernel("Q", frozenset(VkDataType) - {VkDataType.INT64, VkDataType.FLOAT64}),
    "clone": Kernel("T.", _ANY | {VkDataType.INT8}, rank=8),
    "view_copy": Kernel("Tn", _ANY | {VkDataType.INT8}, rank=8),
    "unsqueeze_copy": Kernel("T.", _ANY, rank=8),
    "squeeze_copy.dims": Kernel(
        "T.",
        _ANY,
        (
            _resized(
                "it mistakes negative or several axes",
                lambda x, axes, _: is_buffer(x) and (len(axes) != 1 or axes[0] < 0),
            ),
        ),
        rank=8,
    ),
    "permute_copy permute": Kernel(
        "T.",
        _ANY,
        (_resized("it fails on a negative axis", lambda _, axes, __: min(axes, default=0) < 0),),
        rank=8,
    ),
    "slice_copy.Tensor slice.Tensor": Kernel(
        "T.nnn",
        _ANY,
        (
            Rule(
                "it does not clamp a start before the axis",
                lambda x, axis, start, *_: type(start) is int and start < -x.dims[axis],
            ),
            _resized("it wraps a bound past the axis", _wraps),
        ),
        rank=8,
    ),
    "select_copy.int select.int": Kernel("T.n", _ANY),
    "expand_copy": Kernel("Tn.", _ANY, (Rule("it needs an axis", lambda *a: not a[1]),), rank=8),
    "repeat": Kernel("Tn", _ANY | {VkDataType.INT8}, rank=8),
    "cat": Kernel("L.", _NUMBER),
    "split_with_sizes_copy": Kernel(
        "Tn.",
        _ANY,
        (_resized("its parts keep their first sizes", lambda *_: True),),
    ),
    "unfold_copy": Kernel(
        "T...", _FLOAT, (Rule("it needs a buffer", lambda x, *_: not is_buffer(x)),), rank=8
    ),
    "pixel_shuffle": Kernel("T.", _FLOAT),
    "flip": Kernel("T.", _ANY, channels_packed=True),
    "constant_pad_nd": Kernel(
        "T..",
        _ANY,
        (
            Rule("it pads only the last four axes", lambda _, pad, *__: len(pad) > 8),
            Rule("its value is rounded to a float", lambda *args: not _fits_float(args[2])),
        ),
        rank=8,
    ),
    "full": Kernel(
        "n.....", _ANY, (Rule("its value is rounded", lambda *a: not _fits_float(a[1])),), 8
    ),
    "full_like": Kernel(
        "n......",
        _ANY,
        (
            Rule("its value is rounded", lambda *args: not _fits_float(args[1])),
            _resized("it fails on a constant", lambda x, *_: x.constant_id >= 0),
        ),
        rank=8,
    ),
    "scalar_tensor": Kernel(
        ".....",
        _NUMBER,
        (
            _inexact(
                "it misreads a number that is not a float",
                lambda number, *_: type(number) is not float and number != 0,
            ),
        ),
    ),
    "arange.start_step": Kernel(
        ".n.....",
        _NUMBER,
        (
            Rule("its bounds are rounded", lambda *args: not all(map(_fits_float, args[:3]))),
            _resized(
                "it miscounts unless it goes up in whole steps",
                lambda start, end, step, *_: float in map(type, (start, end, step)) or step < 0,
            ),
        ),
    ),
    "sum.dim_IntList mean.dim": Kernel(
        "T...", _NUMBER, (_HAS_AXES, _LAST_AXIS, _TWO_AXES, _CLAMPED), 8
    ),
    "amax amin": Kernel("T..", _NUMBER, (_HAS_AXES, _LAST_AXIS, _TWO_AXES, _CLAMPED, _NAN), rank=8),
    "argmax argmin": Kernel(
        "T..",
        _NUMBER,
        (_HAS_AXES, _LAST_AXIS, Rule("it needs a buffer", lambda x, *_: not is_buffer(x)), _NAN),
        8,
        VkDataType.INT32,
    ),
    "var.dim": Kernel("T...", _FLOAT, (Rule("it needs a texture", lambda x, *_: is_buffer(x)),)),
    "_softmax _log_softmax": Kernel(
        "T..",
        _FLOAT,
        (
            _HAS_AXES,
            Rule(
                "at rank 4 it takes only the last two axes",
                lambda x, axis, *_: len(x.dims) == 4 and x.dims[0] > 1 and axis % 4 < 2,
            ),
            _inexact("it gives 0 for a result that is NaN or infinite"),
            _HALF_SUMS,
        ),
    ),
    "native_layer_norm": Kernel(
        "T.CC.",
        _FLOAT,
        (Rule("it takes only the last axis", lambda _, shape, *__: len(shape) != 1), _HALF_SUMS),
    ),
    "et_vk.rms_norm": Kernel("TC.", _FLOAT),
    "native_group_norm": Kernel("TCCnnn..", _FLOAT, channels_packed=True),
    "_native_batch_norm_legit_no_training": Kernel(
        "TCCCC..",
        _FLOAT,
        (Rule("it needs rank 4", lambda x, *_: len(x.dims) != 4),),
        channels_packed=True,
    ),
    "linear": Kernel(
        "TCc",
        _FLOAT,
        (
            _ROWS,
            Rule("its weight must be a matrix", lambda _, weight, *__: len(weight.dims) != 2),
            Rule("it drops a batch at rank 4", lambda x, *_: math.prod(x.dims[:-3]) > 1),
            _FLAT_BATCH,
            _HALF_SUMS,
        ),
    ),
    "mm bmm": Kernel("TE", _FLOAT, (_HALF_SUMS,)),
    "addmm": Kernel("ETE..", _FLOAT, (_HALF_SUMS,)),
    "et_vk.sdpa": Kernel(
        "TTTt.",
        _FLOAT,
        (
            Rule(
                "in a buffer it is wrong unless the key's length and width are multiples of 4",
                lambda _, key, *__: is_buffer(key) and (key.dims[-1] % 4 or key.dims[-2] % 4),
            ),
        ),
    ),
    "convolution": Kernel("TCc......", _FLOAT, _CONVOLUTION),
    "et_vk.conv_with_clamp conv_with_clamp": Kernel("TCc........", _FLOAT, (*_CONVOLUTION, _NAN)),
    "avg_pool2d": Kernel("T......", _FLOAT, (_PLAIN_WINDOW,), channels_packed=True),
    "max_pool2d max_pool2d_with_indices": Kernel("T.....", _FLOAT, (_NAN,), channels_packed=True),
    "upsample_nearest2d.vec": Kernel(
        "T..",
        _FLOAT,
        (
            *_UPSAMPLE,
            Rule(
                "it picks other pixels unless the scale is whole",
                lambda x, *args: not _scales_whole(x, args[-1]),
            ),
        ),
        channels_packed=True,
    ),
    "upsample_bilinear2d.vec": Kernel(
        "T...",
        _FLOAT,
        (
            *_UPSAMPLE,
            _resized("it keeps its first scale", lambda *args: args[2]),
            Rule(
                "it divides by zero when it aligns the corners of one pixel",
                lambda *args: args[2] and 1 in args[-1].dims[2:],
            ),
        ),
        channels_packed=True,
    ),
    "grid_sampler_2d": Kernel(
        "Tn...",
        _FLOAT,
        (
            Rule(
                "it is only bilinear, with border padding and aligned corners",
                lambda *args: list(args[2:5]) != [0, 1, True],
            ),
        ),
        channels_packed=True,
    ),
    "embedding": Kernel("CI...", _FLOAT),
    "gather": Kernel(
        "T.I.",
        _ANY,
        (Rule("it mistakes a negative axis", lambda _, axis, *__: axis < 0), _HAS_AXES),
        rank=8,
    ),
    "index_select": Kernel("T.I", _ANY, channels_packed=True),
    "index.Tensor": Kernel(
        "Tn",
        _FLOAT,
        (
            Rule("it takes one index", lambda _, indices, __: len(indices) != 1),
            _inexact("a negative index reads outside the tensor"),
        ),
    ),
    "_weight_int8pack_mm": Kernel(
        "TQC",
        _FLOAT,
        (
            _ROWS,
            Rule("it takes no batch", lambda x, *_: math.prod(x.dims[:-2]) > 1),
            Rule(
                "it loses the signs of a weight that is too large for a texture",
                lambda _, codes, *__: codes.dims[0] > 65536 or codes.dims[1] > 16384,
            ),
            _resized(
                "it skips rows, unless their bound is a multiple of 4 and not of 3",
                lambda x, *_: x.dims[-2] > 1 and (x.dims[-2] % 4 or x.dims[-2] % 3 == 0),
            ),
            _HALF_SUMS,
        ),
        rank=3,
    ),
    "et_vk.linear_q4gsw": Kernel(
        "TQQ.c",
        _FLOAT,
        (
            _ROWS,
            Rule("its outputs must be a multiple of 4", lambda _, codes, *__: codes.dims[0] % 4),
            Rule("it takes no batch", lambda x, *_: math.prod(x.dims[:-2]) > 1),
            _FLAT_BATCH,
        ),
    ),
    "et_vk.embedding_q4gsw": Kernel(
        "QQ.I.",
        _FLOAT,
        (Rule("its width must be a multiple of 32", lambda codes, *_: codes.dims[-1] % 16),),
        rank=3,
    ),
}


def _full_name(name: str) -> str:
    if name.startswith(("et_vk.", "dim_order_ops.", "conv_with_clamp")):
        return f"{name}.default"
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


KERNELS = {
    _full_name(name): kernel for names, kernel in _SPECIFIC.items() for name in names.split()
}
"""A registered operator that is not here is one that we never write. It is taken on trust."""
