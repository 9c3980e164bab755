"""The forms in which ExecuTorch's C++ runtime computes each of its operators correctly.

Every line is a fact about that runtime at `operators.REVISION`: a shader that exists only
for some dtypes, an argument that it ignores, or a case in which it answers wrongly.
"""

import math

from serialization.stock.rules import (
    ANY,
    BATCH_AXIS,
    BYTE,
    CLAMPED,
    CONVOLUTION,
    FLAT_BATCH,
    FLOAT,
    HALF_SUMS,
    HAS_AXES,
    HEAD_STEP,
    INT4_EMBEDDING_STEP,
    INT4_OUTPUT_STEP,
    LAST_AXIS,
    NAN,
    NUMBER,
    PLAIN_WINDOW,
    ROWS,
    THROUGH_FLOAT,
    TWO_AXES,
    UNROUNDED_SCALAR,
    UPSAMPLE,
    WIDE_SCALAR,
    Rule,
    StockKernel,
    casts,
    fits_float,
    inexact,
    is_buffer,
    is_float,
    resized,
    scales_whole,
    wraps,
)
from serialization.vk.graph import VkDataType

_SPECIFIC: dict[str, StockKernel] = {
    "abs cos exp neg round rsqrt sigmoid sin sqrt tan log10 hardswish": StockKernel("T", FLOAT),
    "relu relu6": StockKernel("T", NUMBER, (NAN, THROUGH_FLOAT)),
    "tanh": StockKernel("T", FLOAT, (NAN,)),
    "hardsigmoid": StockKernel("T", FLOAT, (inexact("an infinity gives NaN"),)),
    "leaky_relu hardshrink": StockKernel("T.", FLOAT),
    "clamp hardtanh": StockKernel("T..", NUMBER, (NAN, THROUGH_FLOAT)),
    "gelu": StockKernel(
        "T.", FLOAT, (inexact("it always uses the tanh form", lambda _, a, __: a != "tanh"),)
    ),
    "bitwise_not": StockKernel("T", frozenset({VkDataType.BOOL})),
    "add.Tensor sub.Tensor": StockKernel(
        "EE.",
        NUMBER,
        (Rule("its alpha is rounded to a float", lambda *args: not fits_float(args[2])),),
        rank=8,
    ),
    "mul.Tensor": StockKernel("EE", NUMBER, rank=8),
    "div.Tensor": StockKernel("EE", FLOAT, rank=8),
    "div.Tensor_mode": StockKernel(
        "EE.",
        NUMBER,
        (
            Rule("it always rounds down", lambda *args: args[2] != "floor"),
            Rule("it rounds integers towards zero", lambda x, *_: not is_float(x)),
            inexact("it floors a rounded quotient"),
        ),
        rank=8,
    ),
    "minimum": StockKernel("EE", NUMBER, (NAN,), rank=8),
    "pow.Tensor_Tensor": StockKernel(
        "EE", NUMBER, (inexact("a negative base gives NaN"), THROUGH_FLOAT), rank=8
    ),
    "pow.Tensor_Scalar": StockKernel(
        "T.",
        NUMBER,
        (
            THROUGH_FLOAT,
            inexact(
                "it is wrong for a base that is not positive",
                lambda _, power, __: power < 0 or power % 1,
            ),
        ),
        rank=8,
    ),
    "eq.Tensor": StockKernel(
        "EE", FLOAT, (inexact("floats within 1e-5 count as equal"),), 8, VkDataType.BOOL
    ),
    "lt.Tensor le.Tensor gt.Tensor ge.Tensor": StockKernel("EE", NUMBER, (), 8, VkDataType.BOOL),
    "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar": StockKernel(
        "T.", NUMBER, (WIDE_SCALAR, UNROUNDED_SCALAR), 8, VkDataType.BOOL
    ),
    "bitwise_and.Tensor bitwise_or.Tensor": StockKernel("EE", BYTE, rank=8),
    "logical_and logical_or": StockKernel("EE", frozenset({VkDataType.BOOL}), rank=8),
    "where.self": StockKernel(
        "MTT",
        FLOAT,
        (
            resized(
                "it misaligns operands of rising rank",
                lambda *args: any(
                    0 < max(len(x.dims) for x in args[:at]) < len(args[at].dims) for at in (1, 2)
                ),
            ),
        ),
        rank=8,
    ),
    "_to_copy": StockKernel(
        "T......",
        ANY,
        (
            Rule("it has no such cast", lambda x, *args: not casts(x, args[-1])),
            Rule(
                "it casts between floats only in a texture",
                lambda x, *args: (
                    is_buffer(x)
                    and (x.datatype == args[-1].datatype or (is_float(x) and is_float(args[-1])))
                ),
            ),
        ),
        8,
        VkDataType.UNSET,
    ),
    "dim_order_ops._to_dim_order_copy": StockKernel(
        "T......",
        ANY,
        (
            Rule("it has no such cast", lambda x, *args: not casts(x, args[-1])),
            Rule("it needs a buffer", lambda x, *_: not is_buffer(x)),
        ),
        8,
        VkDataType.UNSET,
    ),
    "et_vk.prepack": StockKernel(
        "Q", frozenset(VkDataType) - {VkDataType.INT64, VkDataType.FLOAT64}
    ),
    "clone": StockKernel("T.", ANY | {VkDataType.INT8}, rank=8),
    "view_copy": StockKernel("Tn", ANY | {VkDataType.INT8}, rank=8),
    "unsqueeze_copy": StockKernel("T.", ANY, rank=8),
    "squeeze_copy.dims": StockKernel(
        "T.",
        ANY,
        (
            resized(
                "it mistakes negative or several axes",
                lambda x, axes, _: is_buffer(x) and (len(axes) != 1 or axes[0] < 0),
            ),
        ),
        rank=8,
    ),
    "permute_copy permute": StockKernel(
        "T.",
        ANY,
        (resized("it fails on a negative axis", lambda _, axes, __: min(axes, default=0) < 0),),
        rank=8,
    ),
    "slice_copy.Tensor slice.Tensor": StockKernel(
        "T.nnn",
        ANY,
        (
            Rule(
                "it does not clamp a start before the axis",
                lambda x, axis, start, *_: type(start) is int and start < -x.dims[axis],
            ),
            resized("it wraps a bound past the axis", wraps),
        ),
        rank=8,
    ),
    "select_copy.int select.int": StockKernel("T.n", ANY),
    "expand_copy": StockKernel(
        "Tn.", ANY, (Rule("it needs an axis", lambda *a: not a[1]),), rank=8
    ),
    "repeat": StockKernel("Tn", ANY | {VkDataType.INT8}, rank=8),
    "cat": StockKernel("L.", NUMBER),
    "split_with_sizes_copy": StockKernel(
        "Tn.",
        ANY,
        (resized("its parts keep their first sizes", lambda *_: True),),
    ),
    "unfold_copy": StockKernel(
        "T...",
        FLOAT,
        (
            Rule("it needs a buffer", lambda x, *_: not is_buffer(x)),
            Rule("it needs an axis", lambda x, *_: not x.dims),
        ),
        rank=8,
    ),
    "pixel_shuffle": StockKernel("T.", FLOAT),
    "flip": StockKernel("T.", ANY, channels_packed=True),
    "constant_pad_nd": StockKernel(
        "T..",
        ANY,
        (
            Rule("it pads only the last four axes", lambda _, pad, *__: len(pad) > 8),
            Rule("its value is rounded to a float", lambda *args: not fits_float(args[2])),
        ),
        rank=8,
    ),
    "full": StockKernel(
        "n.....", ANY, (Rule("its value is rounded", lambda *a: not fits_float(a[1])),), 8
    ),
    "full_like": StockKernel(
        "n......",
        ANY,
        (
            Rule("its value is rounded", lambda *args: not fits_float(args[1])),
            resized("it fails on a constant", lambda x, *_: x.constant_id >= 0),
        ),
        rank=8,
    ),
    "scalar_tensor": StockKernel(
        ".....",
        NUMBER,
        (
            inexact(
                "it misreads a number that is not a float",
                lambda number, *_: type(number) is not float and number != 0,
            ),
        ),
    ),
    "arange.start_step": StockKernel(
        ".n.....",
        NUMBER,
        (
            Rule("its bounds are rounded", lambda *args: not all(map(fits_float, args[:3]))),
            resized(
                "it miscounts unless it goes up in whole steps",
                lambda start, end, step, *_: float in map(type, (start, end, step)) or step < 0,
            ),
        ),
    ),
    "sum.dim_IntList mean.dim": StockKernel(
        "T...", NUMBER, (HAS_AXES, LAST_AXIS, TWO_AXES, BATCH_AXIS, CLAMPED), 8
    ),
    "amax amin": StockKernel(
        "T..", NUMBER, (HAS_AXES, LAST_AXIS, TWO_AXES, BATCH_AXIS, CLAMPED, NAN), rank=8
    ),
    "argmax argmin": StockKernel(
        "T..",
        NUMBER,
        (HAS_AXES, LAST_AXIS, Rule("it needs a buffer", lambda x, *_: not is_buffer(x)), NAN),
        8,
        VkDataType.INT32,
    ),
    "var.dim": StockKernel(
        "T...", FLOAT, (Rule("it needs a texture", lambda x, *_: is_buffer(x)),)
    ),
    "_softmax _log_softmax": StockKernel(
        "T..",
        FLOAT,
        (
            HAS_AXES,
            Rule(
                "at rank 4 it takes only the last two axes",
                lambda x, axis, *_: len(x.dims) == 4 and x.dims[0] > 1 and axis % 4 < 2,
            ),
            inexact("it gives 0 for a result that is NaN or infinite"),
            HALF_SUMS,
        ),
    ),
    "native_layer_norm": StockKernel(
        "T.CC.",
        FLOAT,
        (Rule("it takes only the last axis", lambda _, shape, *__: len(shape) != 1), HALF_SUMS),
    ),
    "et_vk.rms_norm": StockKernel("TC.", FLOAT),
    "native_group_norm": StockKernel("TCCnnn..", FLOAT, channels_packed=True),
    "_native_batch_norm_legit_no_training": StockKernel(
        "TCCCC..",
        FLOAT,
        (Rule("it needs rank 4", lambda x, *_: len(x.dims) != 4),),
        channels_packed=True,
    ),
    "linear": StockKernel(
        "TCc",
        FLOAT,
        (
            ROWS,
            Rule("its weight must be a matrix", lambda _, weight, *__: len(weight.dims) != 2),
            Rule("it drops a batch at rank 4", lambda x, *_: math.prod(x.dims[:-3]) > 1),
            FLAT_BATCH,
            HALF_SUMS,
        ),
    ),
    "mm bmm": StockKernel("TE", FLOAT, (HALF_SUMS,)),
    "addmm": StockKernel("ETE..", FLOAT, (HALF_SUMS,)),
    "et_vk.sdpa": StockKernel(
        "TTTt.",
        FLOAT,
        (
            Rule(
                "in a buffer it is wrong unless the key's length and width are multiples of 4",
                lambda _, key, *__: is_buffer(key) and (key.dims[-1] % 4 or key.dims[-2] % 4),
            ),
        ),
    ),
    "sdpa_with_kv_cache": StockKernel(
        "TTTQQnn....",
        FLOAT,
        (
            Rule("it takes no batch", lambda query, *_: query.dims[0] != 1),
            Rule(
                "it is only causal, with no mask, dropout or scale",
                lambda *args: args[9] is False or any((args[7], args[8], args[10])),
            ),
            Rule(
                f"in a buffer, the width of a head must be a multiple of {HEAD_STEP}",
                lambda query, *_: is_buffer(query) and query.dims[-1] % HEAD_STEP,
            ),
            HALF_SUMS,
        ),
    ),
    "convolution": StockKernel("TCc......", FLOAT, CONVOLUTION),
    "et_vk.conv_with_clamp conv_with_clamp": StockKernel("TCc........", FLOAT, (*CONVOLUTION, NAN)),
    "avg_pool2d": StockKernel("T......", FLOAT, (PLAIN_WINDOW,), channels_packed=True),
    "max_pool2d max_pool2d_with_indices": StockKernel(
        "T.....", FLOAT, (PLAIN_WINDOW, NAN), channels_packed=True
    ),
    "upsample_nearest2d.vec": StockKernel(
        "T..",
        FLOAT,
        (
            *UPSAMPLE,
            Rule(
                "it picks other pixels unless the scale is whole",
                lambda x, *args: not scales_whole(x, args[-1]),
            ),
        ),
        channels_packed=True,
    ),
    "upsample_bilinear2d.vec": StockKernel(
        "T...",
        FLOAT,
        (
            *UPSAMPLE,
            resized("it keeps its first scale", lambda *args: args[2]),
            Rule(
                "it divides by zero when it aligns the corners of one pixel",
                lambda *args: args[2] and 1 in args[-1].dims[2:],
            ),
        ),
        channels_packed=True,
    ),
    "grid_sampler_2d": StockKernel(
        "Tn...",
        FLOAT,
        (
            Rule(
                "it is only bilinear, with border padding and aligned corners",
                lambda *args: list(args[2:5]) != [0, 1, True],
            ),
        ),
        channels_packed=True,
    ),
    "embedding": StockKernel("CI...", FLOAT),
    "gather": StockKernel(
        "T.I.",
        ANY,
        (Rule("it mistakes a negative axis", lambda _, axis, *__: axis < 0), HAS_AXES),
        rank=8,
    ),
    "index_select": StockKernel("T.I", ANY, channels_packed=True),
    "index.Tensor": StockKernel(
        "Tn",
        FLOAT,
        (
            Rule("it takes one index", lambda _, indices, __: len(indices) != 1),
            inexact("a negative index reads outside the tensor"),
        ),
    ),
    "_weight_int8pack_mm": StockKernel(
        "TQC",
        FLOAT,
        (
            ROWS,
            Rule("it takes no batch", lambda x, *_: math.prod(x.dims[:-2]) > 1),
            Rule(
                "it loses the signs of a weight that is too large for a texture",
                lambda _, codes, *__: codes.dims[0] > 65536 or codes.dims[1] > 16384,
            ),
            resized(
                "it skips rows, unless their bound is a multiple of 4 and not of 3",
                lambda x, *_: x.dims[-2] > 1 and (x.dims[-2] % 4 or x.dims[-2] % 3 == 0),
            ),
            HALF_SUMS,
        ),
        rank=3,
    ),
    "et_vk.linear_q4gsw": StockKernel(
        "TQQ.c",
        FLOAT,
        (
            ROWS,
            Rule(
                f"its outputs must be a multiple of {INT4_OUTPUT_STEP}",
                lambda _, codes, *__: codes.dims[0] % INT4_OUTPUT_STEP,
            ),
            Rule("it takes no batch", lambda x, *_: math.prod(x.dims[:-2]) > 1),
            FLAT_BATCH,
        ),
    ),
    "et_vk.embedding_q4gsw": StockKernel(
        "QQ.I.",
        FLOAT,
        (
            Rule(
                f"its width must be a multiple of {INT4_EMBEDDING_STEP}",
                lambda codes, *_: 2 * codes.dims[-1] % INT4_EMBEDDING_STEP,
            ),
        ),
        rank=3,
    ),
}


def _full_name(name: str) -> str:
    if name.startswith(("et_vk.", "dim_order_ops.", "conv_with_clamp", "sdpa_with_kv_cache")):
        return f"{name}.default"
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


KERNELS = {
    _full_name(name): kernel for names, kernel in _SPECIFIC.items() for name in names.split()
}
"""A registered operator that is not here is one that we never write. It is taken on trust."""
