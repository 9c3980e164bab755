"""Calls that a stock file may hold, but that our sample models do not make its exporter write.

Each is a delegate of its own, held against the torch operator of its name or a given function.
"""

from contextlib import closing
from typing import NamedTuple

import executorch.backends.vulkan.custom_ops_lib
import executorch.exir.passes._quant_patterns_and_replacements
import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401 - these register operators.
import pytest
import torch
import torch.nn.functional as F
import torchao.quantization  # noqa: F401

from runtime_shim.engine import Engine
from serialization import ByteRange, NamedDataMap
from tests.comparing import as_numpy, assert_matches
from tests.operators.cases import floats, ints
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import Hashes
from vulkan_backend.ir import graph as ir
from vulkan_backend.ir.constant import Constant

I8, U8 = torch.int8, torch.uint8
CASES = []


class Weight(NamedTuple):
    tensor: torch.Tensor


def call(name, *args, like=None, tolerance=2e-5):
    CASES.append(pytest.param(name, args, like, tolerance, id=name))


def codes(*shape):
    return ints(-128, 128, *shape, dtype=I8)


def scales(*shape):
    return floats(*shape).abs() / 50 + 0.01


def rounded(x, scale, zero):
    return ((x / scale).round() + zero).clamp(-128, 127).sub(zero) * scale


X, CODES = floats(2, 5, 8), codes(2, 5, 8)
call("et_vk.swiglu.default", X, floats(2, 1, 8), like=lambda gate, up: F.silu(gate) * up)
Q = "quantized_decomposed."
call(Q + "quantize_per_tensor.tensor", X, scales(1), ints(0, 9, 1), 0, 255, U8)
call(Q + "dequantize_per_tensor.tensor", CODES, scales(1), ints(-9, 9, 1), -128, 127, I8, None)
call(Q + "quantize_per_channel.default", X, scales(5), ints(-9, 9, 5), 1, -100, 99, I8)
call(Q + "dequantize_per_channel.default", CODES, scales(2), None, 0, -128, 127, I8, None)
PER_TOKEN = scales(2, 5, 1), ints(-9, 9, 2, 5, 1), -128, 127, I8
call(Q + "quantize_per_token.default", X, *PER_TOKEN)
call(Q + "dequantize_per_token.default", CODES, *PER_TOKEN, torch.float32)
for x in (X, X.abs() + 1, X * 0, X / 1e6):
    call(Q + "choose_qparams.tensor", x, -128, 127, 1e-4, I8)
    call(Q + "choose_qparams_per_token_asymmetric.default", x, I8)
BLOCKS = [1, 1, 4], scales(2, 5, 2), ints(-9, 9, 2, 5, 2, dtype=I8), I8
call("torchao.quantize_affine.default", X, *BLOCKS, -8, 7)
call("torchao.dequantize_affine.default", CODES, *BLOCKS, None, None, torch.float32)
for mapping in ("SYMMETRIC", "ASYMMETRIC"):
    for block, keep in ([1, 1, 8], False), ([1, 5, 4], True):
        options = I8, None, None, None, None, None, keep
        call("torchao.choose_qparams_affine.default", X, mapping, block, *options)
PACKED, ROWS = Weight(ints(0, 256, 19, 8, dtype=U8)), ints(0, 19, 2, 3)
call(Q + "embedding_4bit.dtype", PACKED, Weight(scales(19)), None, -8, 7, ROWS, torch.float32)
GROUPED = Weight(scales(19, 2)), Weight(ints(-3, 3, 19, 2).float())
call(Q + "embedding_4bit.dtype", PACKED, *GROUPED, -8, 7, ROWS, torch.float32)

call("et_vk.q8ta_relu.default", CODES, 0.031, 3, 0.017, -120)
call("et_vk.q8ta_pixel_shuffle.default", codes(1, 8, 3, 5), 0.031, 3, 23.7, -5, 2)
LAYER = Weight(codes(12, 8)), Weight(ints(0, 1, 12).int()), Weight(scales(12)), Weight(floats(12))
call(
    "et_vk.linear_q8ta_q8csw.default",
    *(X, 0.021, 4, *LAYER),
    like=lambda x, s, z, w, _, by, b: F.linear(rounded(x, s, z), w * by[:, None], b),
)
call(
    "et_vk.conv2d_q8ta_q8csw.default",
    *(floats(1, 2, 5, 6), 0.021, 4, *LAYER, [2, 2], [1, 2], [1, 0], [1, 1], 1),
    like=lambda x, s, z, w, _, by, b, __, *steps: F.conv2d(
        rounded(x, s, z), (w * by[:, None]).view(12, 2, 2, 2).movedim(-1, 1), b, *steps
    ),
)
call(  # The rows of codes are padded, and the scales are half.
    "et_vk.linear_q8csw.default",
    *(floats(3, 5), Weight(codes(16, 12)), Weight(scales(16).half()), None),
    like=lambda x, w, by, _: F.linear(x, w[:, :5] * by[:, None].float()),
)
for name, shape, groups in ("conv1d_dw", (5, 1, 3), 5), ("conv1d_pw", (7, 5, 1), 1):
    call(
        f"et_vk.{name}.default",
        *(floats(1, 5, 9), Weight(floats(*shape)), None, [2], [1], [1], groups, -0.5, None),
        like=lambda *args: F.conv1d(*args[:-2]).clamp(*args[-2:]),
    )
call("et_vk.apply_rotary_emb_interleaved.default", X, floats(1, 5, 4, 2))

QUERY, CACHE = floats(1, 3, 4, 8), (floats(1, 9, 2, 8), floats(1, 9, 2, 8))
call("llama.custom_sdpa.default", QUERY, *CACHE, 2, None, 0.0, False, 0.3)
call("llama.custom_sdpa.default", QUERY, *CACHE, 6, floats(3, 9), 0.0, False, None)
WIDE = floats(1, 3, 2, 260), floats(1, 9, 1, 260), floats(1, 9, 1, 260)
call("llama.custom_sdpa.default", *WIDE, 4, None, 0.0, True, None, tolerance=1e-4)

for name in ("zeros", "ones"):
    call(f"aten.{name}.default", [2, 3], None, None, None, None)
    call(f"aten.{name}_like.default", CODES, None, None, None, None, None)
call("aten.arange.start_step", 0.5, 4, 0.75, None, None, None, None)
call("aten.relu6.default", X * 9)
call("aten.repeat_interleave.self_int", X, 3, 1, None)
call("aten.repeat_interleave.self_int", X, 2, None, None)
call("aten.select_scatter.default", X, floats(2, 8), 1, -2)
call("aten.t_copy.default", X[0])
call("aten.transpose_copy.int", X, 0, -1)
call("aten.split_copy.Tensor", X, 3, -1)
call("aten.unbind_copy.int", X, 1)


def torch_call(name, args):
    namespace, base, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), base), overload)
    given = list(zip(op._schema.arguments, args, strict=True))
    named = {parameter.name: arg for parameter, arg in given if parameter.kwarg_only}
    return op(*(arg for parameter, arg in given if not parameter.kwarg_only), **named)


def run_alone(name, args, results):
    def declared(arg):
        if isinstance(arg, Weight):
            return ir.IrTensor(arg.tensor.dtype, arg.tensor.shape, constant=Constant.of(arg.tensor))
        return ir.IrTensor(arg.dtype, tuple(arg.shape)) if torch.is_tensor(arg) else arg

    values, outputs = list(map(declared, args)), list(map(declared, results))
    only = ir.IrCall(name, dict(enumerate(values)), outputs, returns_list=len(outputs) > 1)
    inputs = {value: arg for value, arg in zip(values, args, strict=True) if torch.is_tensor(arg)}
    graph, blobs = builder.build(ir.IrGraph(list(inputs), outputs, [only]), Hashes())
    data = {blob.key: ByteRange.from_bytes(as_numpy(blob.constant.load()).data) for blob in blobs}
    options = {"device": None, "verify": True, "memory_budget": None, "weight_names": {}}
    with closing(Engine(NamedDataMap(data), **options)) as engine:
        delegate = engine.delegate(graph, ByteRange.from_bytes(b""), name)
        return delegate.run(list(map(as_numpy, inputs.values())))


@pytest.mark.parametrize(("name", "args", "like", "tolerance"), CASES)
def test_call(name, args, like, tolerance):
    plain = [arg.tensor if isinstance(arg, Weight) else arg for arg in args]
    expected = like(*plain) if like else torch_call(name, plain)
    results = [expected] if torch.is_tensor(expected) else expected
    assert_matches(run_alone(name, args, results), results, tolerance)
