"""The operator table: one line to a case, over awkward shapes.

`case(operator, function, *inputs, weights=...)` names an operator that must be delegated. An input
is a tensor, or a shape to fill with random floats. Weights follow the inputs as arguments.
shaders.py says which shader each operator must run; `runs` names others, as for an empty tensor.
"""

import math
from collections import namedtuple
from functools import partial

import torch
import torch.nn.functional as F

from tests.vision import deform_conv2d, roi_align

Case = namedtuple("Case", "operator function inputs weights tolerance runs")
CASES = {}
_random = torch.Generator().manual_seed(0)
INF, NAN = math.inf, math.nan


def floats(*shape, scale=1.0, dtype=torch.float32):
    return (torch.randn(shape, generator=_random) * scale).to(dtype)


def ints(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_random).to(dtype)


def bools(*shape):
    return ints(0, 2, *shape, dtype=torch.bool)


def case(operator, function, *inputs, weights=(), tolerance=2e-5, runs=None):
    inputs, weights = (
        tuple(floats(*t) if isinstance(t, tuple) else t for t in group)
        for group in (inputs, weights)
    )
    number = sum(known.operator == operator for known in CASES.values())
    CASES[f"{operator}-{number}"] = Case(operator, function, inputs, weights, tolerance, runs)


EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 1e-4, -3e-6, 30, -30, 95, -95, 1e4])
EDGES = torch.cat([EDGES, torch.tensor([INF, -INF, NAN]), floats(40), floats(9, scale=8)])
FINITE = EDGES[EDGES.isfinite()]
SIGNED = torch.tensor([-9, -4, -3, -1, 1, 2, 3, 7])
BIG = torch.tensor([2**24 + 1, -(2**24) - 3, 2**30 + 1, 5])  # Wrong if they pass through a float.
TIES = ints(0, 4, 3, 7, 5).float()
half = partial(floats, dtype=torch.float16)

# Elementwise
UNARY = """abs acos acosh asin asinh atan atanh ceil cos erf exp expm1 floor isinf isnan log log10
    log1p log2 logical_not neg reciprocal round rsqrt sigmoid sin sqrt tan tanh trunc relu sinh
    cosh"""
for name in UNARY.split():
    case(name, getattr(torch, name), EDGES)
case("sign", torch.sign, FINITE)
ACTIVATIONS = "gelu silu hardswish hardsigmoid hardshrink softplus leaky_relu elu hardtanh"
for name in ACTIVATIONS.split():
    case(name, getattr(F, name), FINITE, tolerance=2e-6)
case("gelu", partial(F.gelu, approximate="tanh"), FINITE, tolerance=2e-6)
case("elu", F.selu, (3, 5))
case("softplus", partial(F.softplus, beta=2.0, threshold=3.0), FINITE)
case("sqrt", torch.sqrt, ints(0, 99, 7))
case("clamp", lambda x: (x.clamp(min=-1), x.clamp(max=0.5), x.clamp(1, -1)), EDGES)
case("clamp", lambda x: (x.clamp(-(2**24) - 1, 2**40), x.clamp(max=2**24 + 1)), BIG)
case("clamp", lambda x, y, z: (x.clamp(y, z), x.clamp(max=y)), (3, 5), (5,), (3, 1))
BINARY = "add sub mul div maximum minimum atan2 eq ne lt le gt ge"
for name in BINARY.split():
    case(name, getattr(torch, name), EDGES[:19, None], EDGES[:19])
    case(name, getattr(torch, name), ints(-5, 5, 3, 1, 5), SIGNED[:, None].int())
for name in ["logical_and", "logical_or", "logical_xor"]:
    case(name, getattr(torch, name), TIES, bools(5))
for name in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
    op = getattr(torch, name)
    case(
        name,
        lambda x, y, m, op=op: (op(x, y), op(x, 6), op(m, m.flip(0))),
        BIG,
        BIG.flip(0),
        bools(9),
    )
case("bitwise_not", lambda *xs: [~x for x in xs], BIG, bools(5), ints(0, 256, 5, dtype=torch.uint8))
for name, op in {"fmod": torch.fmod, "remainder": torch.remainder}.items():
    case(name, lambda x, y, op=op: (op(x, y), op(x, 0.7)), floats(9, 1, scale=300), SIGNED / 4)
    case(name, lambda x, y, op=op: (op(x, y), op(x, -3)), torch.cat([BIG, SIGNED])[:, None], SIGNED)
for dtype, number in [(torch.uint8, -2), (torch.int8, 200)]:  # It wraps, as does a rank-0 tensor.
    case(
        "remainder",
        lambda x, t, n=number: [
            *(x // n, x % n, x.fmod(t), x > n, t > x, x == t, x / n),
            *(x.clamp(min=t), x.maximum(t), x.div(t, rounding_mode="trunc")),
        ],
        torch.tensor([1, 3, 100, -2, -56]).to(dtype),
        torch.tensor(number),
    )
case("gt", lambda x: (x > 2**32 + 3, x == 2**32 + 3), SIGNED.int())
for mode in ("floor", "trunc"):
    case("div", partial(torch.div, rounding_mode=mode), SIGNED[:, None] * 1.5, SIGNED / 2)
    case("div", partial(torch.div, rounding_mode=mode), torch.cat([BIG, SIGNED])[:, None], SIGNED)
case("pow", torch.pow, EDGES[:8, None] * 2, torch.tensor([0, 1, 2, 3, -1, -2, 0.5, 1.7, 17]))
case("pow", lambda x: [x**p for p in (2, 3, 0.5, -0.5, -1, 2.5)] + [2**x], (3, 5))
case("pow", torch.pow, SIGNED[:, None], torch.arange(6))
case("add", lambda x, y: (torch.add(x, y, alpha=3), torch.sub(x, y, alpha=0.5)), (2, 3), (3,))
case("add", lambda x: (x + 1, x - 2**24, x * -1, x > 2**24, x < 2**40, x.abs()), BIG)
case("add", lambda x, y: (x + y, x * y, x - y), *(ints(0, 256, 9, dtype=torch.uint8) for _ in "xy"))
case("mul", lambda x, y: (x + y, x * y, -x), *(ints(-128, 128, 9, dtype=torch.int8) for _ in "xy"))
case("mul", lambda x: x * x, ints(2**20, 2**30, 5, dtype=torch.int32))
case("add", torch.add, (), ())
case("add", torch.add, (2, 1, 3, 1, 2, 1, 3, 1), (1, 2, 1, 3, 1, 2, 1, 2))
case("add", lambda x, y: x + y.t(), (130, 131), (131, 130))
case("add", torch.add, (0, 3), (3,), runs="")
case("mul", lambda x, y: (x * y, x == 0.1), half(3, 7), half(7))
case("mul", lambda x, w: x * w, floats(5, dtype=torch.bfloat16), weights=[floats(5).bfloat16()])
case("mm", torch.mm, floats(3, 5, dtype=torch.float64), floats(5, 2, dtype=torch.float64))
case("mul", torch.mul, (70, 300), weights=[(70, 300)])
case("where", torch.where, bools(3, 1), (5,), ints(-9, 9, 3, 5))
case("where", torch.where, bools(4), BIG, BIG.flip(0))
case("where", lambda x, m: torch.where(m, x, -INF), (3, 5), weights=[bools(5)])
case("masked_fill", lambda x, m: x.masked_fill(m, -1e9), (3, 5), bools(3, 1))
TYPES = torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool
case("_to_copy", lambda x: [x.to(t) for t in TYPES], floats(33, scale=40).abs())
case("_to_copy", lambda x: [x.to(t) for t in (*TYPES[2:], torch.float32)], BIG)
case("_to_copy", lambda x: x.half().float(), torch.cat([EDGES, EDGES * 7, EDGES / 3e4]))

case("_to_copy", lambda x: torch.where(x < 1, 0, 8 + x.log().long()), torch.arange(4.0))

# Views, copies and creation
case("permute_copy", lambda x: x.permute(4, 2, 0, 3, 1).reshape(-1, 6), (2, 3, 1, 5, 7))
case("permute_copy", lambda x: x.permute(7, 0, 6, 1, 5, 2, 4, 3), (2, 3, 2, 1, 2, 3, 2, 2))
case("view_copy", lambda x: (x.view(7, -1), x[:, 1:].reshape(2, 3, 7)), (3, 3, 7))
case("slice_copy", lambda x: (x[1:, ::2, -3:], x[:, 9:], x[:, -99:99:4]), (3, 7, 5))
case("select_copy", lambda x: (x[-1], x[:, 2], x[0, 0, 0]), (3, 7, 5))
case("expand_copy", lambda x: x.expand(2, -1, 4, 5), (3, 1, 5))
case("squeeze_copy", lambda x: (x.squeeze(), x.squeeze(0), x.squeeze((1, 2))), (1, 3, 1), runs="")
case("unsqueeze_copy", lambda x: (x.unsqueeze(-1), x.unsqueeze(1)), (3, 5), runs="")
case("split_with_sizes_copy", lambda x: (*x.split([2, 0, 5], 1), *x.chunk(2)), (3, 7))
case("diagonal_copy", lambda x: [x.diagonal(k, 2, 0) for k in (0, 2, -1, 9)], (4, 3, 5))
case("unfold_copy", lambda x: x.unfold(1, 3, 2), (2, 9, 3))
case("as_strided_copy", lambda x: x.as_strided((3, 2), (2, 3), 1), (3, 5))
case("flip", lambda x: x.flip(0, 2), (3, 7, 5))
case("cat", lambda x, y, z: torch.cat([x, y, z], -2), (2, 3, 5), (2, 0, 5), ints(0, 9, 2, 1, 5))
case("cat", lambda x, y: torch.cat([x, y], 1), half(3, 3), half(3, 2))
case("repeat", lambda x: x.repeat(2, 1, 3), (3, 5))
case("slice_scatter", lambda x, y: x.slice_scatter(y, 1, 1, 6, 2), (3, 7), (3, 3))
case("where", lambda x, y: x.select_scatter(y, 1, -2), (3, 7), (3,))
case("pixel_shuffle", lambda x: F.pixel_shuffle(x, 3), (2, 18, 3, 5))
case("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 2), (2, 3, 6, 10))
case("constant_pad_nd", lambda x: F.pad(x, (2, 2, -1, 3, 1, 0), value=1.5), (2, 4, 5))
for mode, name in (("reflect", "reflection"), ("replicate", "replication")):
    for rank, pad in ((1, (3, 1)), (2, (1, 2, 3, -1)), (3, (1, 1, 0, 2, 2, 1))):
        case(f"{name}_pad{rank}d", partial(F.pad, pad=pad, mode=mode), (2, 3, *(4, 5, 6)[:rank]))
case("cat", lambda x: torch.cat([x[:, -2:], x, x[:, :1]], 1) + F.pad(x, (2, 1), "circular"), (2, 5))

# Reductions
for name in ("sum", "mean", "amax", "amin", "var"):
    op = getattr(torch, name)
    dims = ((0,), (-1,), (0, 2), (1, 3), (0, 1, 2, 3))
    case(
        name,
        lambda x, op=op, dims=dims: [op(x, d, keepdim=len(d) == 2) for d in dims],
        (3, 7, 2, 5),
    )
    case(name, lambda x, op=op: (op(x, (0,)), op(x, (1,)), op(x, (0, 1))), floats(259, 270) + 1)
case("sum", lambda x, m: (x.sum(), m.sum(0), m.sum(dtype=torch.float32)), BIG, bools(300, 3))
case("sum", lambda x: (x.sum(0), x.sum(1), x.mean(0), x.prod(0)), (0, 3), runs="map")
case("sum", lambda x: x.sum(-1), half(3, 999) + 1)
case("prod", lambda x, y: (x.prod(), x.prod(1), y.prod(0)), (3, 5), SIGNED)
case(
    "any", lambda x, y: (x.any(), x.any(1), y.any((0, 2)), x.all(0), y.all()), bools(3, 2), TIES - 1
)
for name in ("max", "min"):
    op, arg = getattr(torch, name), getattr(torch, f"arg{name}")
    case(name, lambda x, y, op=op: (op(x), *op(x, 1), *op(y, 0)), TIES, EDGES)
    case(f"arg{name}", lambda x, y, arg=arg: (arg(x), arg(x, 1, True), arg(y, 0)), TIES, BIG)
case("argmax", lambda x: x.argmax(-1), (2, 70001))
case("cumsum", lambda x, y: (x.cumsum(1), y.cumsum(0), (x > 0).cumsum(0)), (3, 7, 2), BIG)
case("cumsum", lambda x: x.cumsum(0), ints(0, 9, 70001, 2))
case("sort", lambda x, y: (*x.sort(1), *y.sort(0, True)), (3, 13, 2), BIG)
case("sort", lambda x: x.sort()[0], EDGES)
case("topk", lambda x: (*x.topk(5), *x.topk(1, 0, largest=False)), (3, 1001))

# Normalisation
case("_softmax", lambda x: [x.softmax(d) for d in range(3)], floats(3, 7, 1) - 300)
case("_softmax", lambda x: x.softmax(-1), floats(3, 70001, scale=3), tolerance=1e-4)
case("_softmax", lambda x: x.softmax(-1), torch.tensor([[-INF, 1, 2], [-INF, -INF, -INF]]))
case("_log_softmax", lambda x: (x.log_softmax(0), x.log_softmax(1)), floats(5, 333, scale=9))
case(
    "native_layer_norm",
    lambda x, w, b: F.layer_norm(x, (13,), w, b),
    (2, 5, 13),
    weights=[(13,), (13,)],
)
case("native_layer_norm", lambda x: F.layer_norm(x, (7, 67)), floats(3, 7, 67) + 9, tolerance=1e-4)
case("native_layer_norm", lambda x, w: torch.native_layer_norm(x, (5,), w, None, 0.1), (3, 5), (5,))
case("rms_norm", lambda x, w: F.rms_norm(x, (333,), w, 1e-6), (2, 3, 333), weights=[(333,)])
case(
    "native_group_norm",
    lambda x, w, b: F.group_norm(x, 3, w, b),
    (2, 6, 5, 3),
    weights=[(6,), (6,)],
)
case("native_group_norm", lambda x: F.group_norm(x, 1), (1, 2, 12001))
STATISTICS = [(13,), floats(13).abs() + 0.1, (13,), (13,)]
case("_native_batch_norm_legit_no_training", F.batch_norm, (2, 13, 3, 5), weights=STATISTICS)
case("_native_batch_norm_legit", F.instance_norm, (2, 3, 5, 7))

# Matrix products
for m, k, n in ((1, 1, 1), (1, 67, 35), (7, 13, 17), (13, 64, 48), (50, 300, 131), (1, 256, 160)):
    case("linear", F.linear, (m, k), weights=[(n, k), (n,)])
case("linear", F.linear, (2, 3, 5, 19), (21, 19), (21,))
case("linear", F.linear, (19,), weights=[(3, 19)])
case("linear", F.linear, (3, 19), (19,))
case("linear", F.linear, (0, 5), weights=[(3, 5)], runs="")
case("linear", F.linear, half(7, 37), weights=[half(19, 37), half(19)], tolerance=4e-3)
case("linear", F.linear, half(45, 100), weights=[half(83, 100)], tolerance=4e-3)
case("linear", F.linear, floats(1, 70).bfloat16(), weights=[floats(19, 70).bfloat16()])
case("linear", lambda x, w: F.linear(x.transpose(0, 2), w), (12, 3, 5), weights=[(17, 12)])
for act in (F.relu, F.relu6, F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.hardswish):
    case(
        "linear",
        lambda x, r, w, b, act=act: act(r + F.linear(x, w, b)),
        (7, 9),
        (7, 19),
        weights=[(19, 9), (19,)],
    )
case("linear", lambda x, r, w: (F.linear(x, w) + r).relu(), (7, 9), (2, 1, 19), weights=[(19, 9)])
case("mm", torch.mm, (7, 37), (37, 19))
case("mm", torch.mm, (3, 0), (0, 5), runs="map")
case("mm", torch.mm, ints(-3000, 3000, 3, 7), ints(-3000, 3000, 7, 5), runs="map reduce")
case("bmm", torch.bmm, (3, 9, 33), (3, 33, 18))
case("bmm", torch.matmul, (2, 1, 1, 5), (3, 5, 7))
case("bmm", torch.bmm, (3, 9, 5), weights=[(3, 5, 18)])
case("addmm", torch.addmm, (7, 1), (7, 5), (5, 19))
case("addmm", partial(torch.addmm, beta=0.5, alpha=-2), (19,), (7, 5), (5, 19))
sdpa, SDPA = F.scaled_dot_product_attention, "scaled_dot_product_attention"
QKV = (2, 3, 5, 6), (2, 3, 7, 6), (2, 3, 7, 9)
case(SDPA, sdpa, *QKV)
case(SDPA, partial(sdpa, is_causal=True, scale=0.3), *QKV)
case(SDPA, sdpa, *QKV, (2, 1, 5, 7))
case(SDPA, sdpa, *QKV, bools(5, 7) & (torch.arange(5) > 0)[:, None])
case(
    SDPA,
    partial(sdpa, enable_gqa=True, is_causal=True),
    (1, 6, 19, 8),
    (1, 2, 19, 8),
    (1, 2, 19, 8),
)
case(SDPA, sdpa, (1, 33), (250, 33), (250, 4))
case(SDPA, sdpa, (1, 2, 1400, 4), (1, 2, 401, 4), (1, 2, 401, 4))


# Convolution
def conv(x, w, transposed=False, **options):
    op = getattr(F, f"conv{'_transpose' * transposed}{len(x) - 2}d")
    channels = w[1] * options.get("groups", 1) if transposed else w[0]
    case("convolution", partial(op, **options), x, weights=[w, (channels,)])


conv((1, 3, 17, 15), (19, 3, 7, 7), stride=2, padding=3)
conv((2, 13, 5, 7), (17, 13, 3, 3), padding=1)
conv((1, 32, 30, 29), (40, 32, 3, 3), padding=(0, 2))
conv((2, 13, 5, 7), (17, 13, 1, 1))
conv((1, 16, 7, 7), (32, 16, 1, 1), stride=2)
conv((1, 5, 11, 9), (3, 5, 2, 3), dilation=(3, 2), stride=(1, 2))
conv((1, 4, 6, 5), (6, 2, 3, 3), groups=2)
conv((2, 12, 3, 5), (51, 4, 1, 1), groups=3)
conv((1, 13, 8, 8), (13, 1, 7, 7), groups=13, padding=3)
conv((2, 32, 21, 19), (32, 1, 3, 3), groups=32, stride=2, dilation=2, padding=1)
conv((1, 6, 5, 5), (6, 1, 1, 1), groups=6)
conv((1, 4, 5, 6), (12, 1, 3, 2), groups=4)
conv((2, 5, 19), (7, 5, 3), stride=2, padding=4)
conv((1, 18, 70), (18, 1, 41), groups=18, padding=20)
conv((1, 1, 99), (5, 1, 10), stride=5)
conv((1, 3, 4, 5, 6), (5, 3, 2, 3, 3), padding=1)
conv((1, 5, 4, 5, 6), (5, 1, 3, 3, 3), padding=1, groups=5)
conv((1, 1, 1, 1), (1, 1, 1, 1))
conv((2, 5, 7), (5, 3, 4), True, stride=3, padding=1, output_padding=2)
conv((1, 4, 5, 3), (4, 3, 3, 2), True, stride=(2, 3), dilation=(2, 2), groups=2, padding=(3, 0))
conv((1, 3, 2, 3, 4), (3, 17, 2, 3, 1), True, stride=2)
case("convolution", partial(F.conv2d, padding=1), (1, 5, 6, 7), (19, 5, 3, 3), (19,))
case("convolution", partial(F.conv2d, groups=5), (1, 5, 6, 7), (5, 1, 3, 3))
case("convolution", F.conv2d, half(1, 3, 6, 7), weights=[half(5, 3, 3, 3)], tolerance=4e-3)
case(
    "convolution",
    partial(F.conv1d, groups=5),
    half(1, 5, 9),
    weights=[half(5, 1, 3)],
    tolerance=4e-3,
)
case(
    "convolution",
    lambda x, w: F.relu(F.conv2d(y := F.conv2d(x, w), w) + y),
    (2, 7, 5, 3),
    weights=[(7, 7, 1, 1)],
)
case("convolution", lambda x, w: F.relu6(F.conv2d(x, w) + x), (2, 7, 5, 3), weights=[(7, 7, 1, 1)])

# Pooling
max_pool = partial(F.max_pool2d, return_indices=True)
case("max_pool2d_with_indices", lambda x: max_pool(x, 3, 2, 1), TIES[None] - 9)
case(
    "max_pool2d_with_indices",
    lambda x: max_pool(x, (2, 3), 2, 1, (2, 1), ceil_mode=True),
    (3, 8, 9),
)
case("max_pool2d_with_indices", lambda x: max_pool(x, 2)[0], EDGES[:48].view(1, 1, 6, 8))
case("max_pool2d_with_indices", lambda x: F.max_pool1d(x, 3), (2, 3, 11))
case(
    "max_pool3d_with_indices",
    lambda x: F.max_pool3d(x, 2, 1, 1, return_indices=True),
    (1, 2, 3, 4, 5),
)
case("adaptive_max_pool2d", lambda x: F.adaptive_max_pool2d(x, (3, 7), True), (1, 2, 7, 5))
case("adaptive_max_pool3d", lambda x: F.adaptive_max_pool3d(x, 2, True), (1, 2, 3, 4, 5))
for options in ({}, {"count_include_pad": False}, {"divisor_override": 5}):
    case(
        "avg_pool2d",
        partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, **options),
        (2, 3, 8, 7),
    )
case("avg_pool3d", lambda x: F.avg_pool3d(x, (1, 2, 3)), (1, 2, 3, 5, 7))
case("_adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (3, 7)), (2, 3, 9, 5))
case("_adaptive_avg_pool3d", lambda x: F.adaptive_avg_pool3d(x, (2, 3, 2)), (1, 2, 3, 5, 7))

# Indexing
case("embedding", F.embedding, ints(0, 37, 2, 5), weights=[(37, 13)])
case("embedding", F.embedding, ints(0, 2001, 99).int(), weights=[(2001, 20)])
case("embedding", F.embedding, ints(0, 37, 9), weights=[half(37, 13)])
case("embedding", F.embedding, ints(0, 7, 9), (7, 3))
for mode in ("sum", "mean", "max"):
    bag = partial(F.embedding_bag, mode=mode, padding_idx=2)
    case(
        "_embedding_bag_forward_only",
        lambda i, o, w, bag=bag: bag(i, w, o),
        ints(0, 5, 11),
        torch.tensor([0, 3, 3, 9]),
        weights=[(5, 7)],
    )
case(
    "index_select",
    lambda x, i: (x.index_select(1, i), x.index_select(0, i)),
    (5, 7, 3),
    ints(0, 5, 9),
)
case("gather", lambda x, i: x.gather(1, i), (4, 7, 3), ints(0, 7, 3, 9, 2))
case("gather", lambda x, i: x.gather(0, i), ints(-(2**30), 2**30, 20001), ints(0, 20001, 99))
case(
    "index",
    lambda x, i, j: (x[i], x[:, i, j], x[i, :, j], x[..., j]),
    (5, 6, 7),
    ints(-5, 5, 3, 1),
    ints(-6, 6, 4),
)
ROWS = torch.tensor([3, 0, -1])
case("index_put", lambda x, i, v: x.index_put((i,), v), (5, 3), ROWS, (3,))
case("index_put", lambda x, i, v: x.index_copy(1, i % 5, v), half(2, 5, 3), ROWS, half(2, 3, 3))
case(
    "index_put",
    lambda x, i, j, v: x.index_put((i, j), v, True),
    (3, 2),
    ints(0, 3, 99),
    ints(0, 2, 99),
    (99,),
)
case("index_put", lambda x, m, v: x.index_put((m,), v), (5, 3), bools(5), (), runs="map")
PLACES = floats(3, 7).argsort(1)[:2, :4]
case("scatter", lambda x, i, v: (x.scatter(1, i, v), x.scatter(1, i, 2.5)), (3, 7), PLACES, (3, 5))
case("scatter_add", lambda x, i, v: x.scatter_add(0, i, v), BIG, ints(0, 4, 70), ints(-9, 9, 70))
case("scatter_add", lambda x, i, v: x.scatter_add(0, i, v), (20001,), ints(0, 20001, 70), (70,))
for how in ("sum", "prod", "mean", "amax", "amin"):
    case(
        "scatter_reduce",
        lambda x, i, v, how=how: [
            x.scatter_reduce(1, i, v, how, include_self=s) for s in (True, False)
        ],
        (3, 7),
        ints(0, 7, 3, 9),
        (3, 9),
    )

# Resampling
for options in ({"size": (7, 4)}, {"scale_factor": (2, 1.7)}):
    case("upsample_nearest2d", partial(F.interpolate, **options), (2, 3, 5, 9))
    for corners in (False, True):
        case(
            "upsample_bilinear2d",
            partial(F.interpolate, mode="bilinear", align_corners=corners, **options),
            (2, 3, 5, 9),
        )
for index, mode in enumerate(("bilinear", "nearest", "bicubic")):
    for turn, padding in enumerate(("zeros", "border", "reflection")):
        sample = partial(
            F.grid_sample, mode=mode, padding_mode=padding, align_corners=(index + turn) % 2 == 0
        )
        case("grid_sampler_2d", sample, (2, 3, 5, 7), floats(2, 4, 6, 2, scale=1.3))


# Forms that take a path of their own
case("erfc", torch.erfc, EDGES)
case("copysign", lambda x, y: (1 / x.copysign(y), y.copysign(-2)), EDGES[:17, None], EDGES[:17])
case("copysign", torch.copysign, SIGNED[:, None], SIGNED)
case("round", lambda x: (x.round(), x.floor(), x.trunc()), BIG)
case("pow", lambda x: (x**4, x**-5, x**0), (3, 5))
case("_to_copy", lambda x: x.bool(), ints(0, 3, 9, dtype=torch.uint8) * 127)
case("cat", lambda x, y: torch.cat([x, y], 1), bools(2, 3), bools(2, 4))
case("cat", lambda x, y: torch.cat([x, y], 2), (2, 1, 3, 2, 3), (2, 1, 2, 2, 3))
case("copy", lambda x, y: x.clone().copy_(y) + x, (3, 5), ints(-9, 9, 5))
case("unfold_copy", lambda x: x.unfold(0, 1, 1), (), runs="")
case("sort", lambda x: (*x.sort(), *x.median(0), x.cumsum(0)), (), runs="map")
case("index_select", lambda x, i: x.index_select(0, i), (), torch.tensor([0]))
case(
    "index",
    lambda x, i: (x[i], x[:, i - 1] * 2, x[x.sum(1).argmax(), i], x.select(-1, i.int().item())),
    (4, 5),
    torch.tensor(-2),
)
case("scatter", lambda x, i, v: x.scatter(1, i, v), (3, 7), ints(0, 7, 3, 0), (3, 5), runs="map")
case("_softmax", lambda x: x.softmax(1), (0, 3), runs="")
case("rms_norm", lambda x: F.rms_norm(x, (13,), None, 1e-3), (2, 1, 3, 2, 13))
case("bmm", lambda x, y: x @ y.expand(3, -1, -1), (3, 4, 5), (1, 5, 19))
case(SDPA, sdpa, (2, 3, 5, 6), (1, 3, 7, 6), (1, 3, 7, 9))
case(SDPA, sdpa, (1, 2, 4), (1, 333, 4), (1, 333, 4), bools(2, 333))
case("convolution", partial(F.conv_transpose2d, stride=2), (1, 3, 4, 5), (3, 2, 3, 2))
case("avg_pool3d", lambda x: F.avg_pool3d(x, 2, divisor_override=3), (1, 2, 3, 5, 4))
case("max_pool2d_with_indices", lambda x: F.max_pool2d(x, 2, return_indices=True), TIES.int())
case(
    "_embedding_bag_forward_only",
    lambda i, o, s, w: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=s),
    *(ints(0, 5, 11), torch.tensor([0, 3, 3, 9]), (11,)),
    weights=[(5, 7)],
)
for mode, padding in (("bilinear", "zeros"), ("bilinear", "reflection"), ("nearest", "border")):
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    case("grid_sampler_3d", sample, (2, 3, 4, 5, 7), floats(2, 3, 2, 5, 3, scale=1.3))
case("fft", lambda x: torch.view_as_real(torch.fft.fft(x, dim=1)), (3, 120, 2))
case("fft", lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2, 263), (2, 263))
case("cumsum", lambda x: x.cumsum(1), (2, 3001, 2))
for kind, gates in ("lstm", 4), ("gru", 3):
    case(
        "recurrent",
        lambda x, h, c, w, b, kind=kind: torch.ops.vkpte.recurrent(x, h, c, w, b, None, kind, True),
        *((5, 3, gates * 13), (3, 13), (3, 13)),
        weights=[floats(gates * 13, 13, scale=0.3), (gates * 13,)],
    )
case("cumprod", lambda x, y: (x.cumprod(1), y.cumprod(0), (x > -1).cumprod(0)), (3, 7, 2), SIGNED)
case("cumprod", lambda x: x.cumprod(1), 1 + floats(2, 3001, 2, scale=0.01))
case("cumprod", lambda x: x.cumprod(0), ints(0, 2, 700, 2) * 2 - 1)
case("cumprod", lambda x: x.cumprod(1), torch.stack([EDGES, EDGES.flip(0), EDGES.roll(-2)]))
case(
    "cumprod",
    lambda x: x.cumprod(0),
    torch.tensor([1e-30, 1e-30, 1e30, 1e30, 1e30, 1e30, 1e-30]).log2().round().exp2(),
)

# Linear systems. Their rows are shuffled, so that the pivots must be searched for.
SYSTEMS = (floats(3, 2, 7, 7) + 6 * torch.eye(7))[..., [3, 0, 6, 1, 2, 5, 4], :]
DEFINITE = SYSTEMS @ SYSTEMS.mT + floats(7, 7).triu(1)
case("solve", torch.linalg.inv, SYSTEMS)
case(
    "solve",
    lambda a, b: (torch.linalg.solve(a, b), torch.linalg.solve(a, b[0, :, 0])),
    SYSTEMS,
    (2, 7, 5),
)
case("solve", torch.inverse, floats(1500, 2, 2, scale=0.2) + torch.eye(2).flip(0))
case(
    "cholesky",
    lambda a: (torch.linalg.cholesky(a), torch.linalg.cholesky(a.mT, upper=True)),
    DEFINITE,
)

# torchvision. Boxes lie inside, across an edge, around, outside, within a pixel, and backwards.
BOXES = torch.tensor(
    [
        *([0, 2.2, 3.1, 17.3, 12.6], [2, -7.1, 9.3, 11.2, 40.7], [1, -190.3, -95.2, 210.1, 77.7]),
        *([1, 90.1, 80.2, 99.3, 88.9], [2, 5.1, 5.2, 5.4, 5.9], [0, 14.1, 9.2, 3.3, 2.7]),
    ]
)
for ratio, aligned in (2, False), (-1, True), (0, False):
    case(
        "roi_align",
        lambda x, boxes, rest=(ratio, aligned): roi_align(x, boxes, 0.5, 3, 2, *rest),
        *((3, 5, 9, 13), BOXES),
    )
case(
    "roi_align",
    lambda x, boxes: roi_align(x.permute(0, 3, 1, 2), boxes, 1.0, 1, 1, -1, False),
    *(floats(3, 41, 47, 3) + 1, BOXES),
)
case(
    "grid_sampler_2d",
    lambda x, moves, gains, w, b: deform_conv2d(
        x, w, moves, gains, b, 2, 1, 1, 2, 1, 2, 2, 3, True
    ),
    *((2, 6, 5, 4), floats(2, 36, 3, 6, scale=2), (2, 18, 3, 6)),
    weights=[(4, 3, 3, 2), (4,)],
)

_PRODUCTS = "linear", "mm", "bmm", "addmm", "convolution", SDPA
PRODUCTS = [name for name, known in CASES.items() if known.operator in _PRODUCTS]
"""The cases that have a matrix product."""
