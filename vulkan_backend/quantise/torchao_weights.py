"""Bring the weights that torchao has quantised to our own quantised layers."""

from collections.abc import Mapping
from typing import Any

import torch

from serialization.operator_table import DEQUANTISE, Trait, has_trait
from vulkan_backend.ir.constant import chunks
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, derived, is_constant
from vulkan_backend.quantise.blocks import GROUP_STEP, Quantised, assemble, by_rows
from vulkan_backend.quantise.layers import only_layers_read, use_quantised

_VIEW = "aten.view_copy.default"


def lower_torchao(graph: IrGraph) -> None:
    """This must run before folding, which would turn small quantised weights back into floats."""
    users, found = graph.users(), {}
    for call in graph.calls:
        if call.name == DEQUANTISE and only_layers_read(call.output, users[call.output]):
            found[call] = _quantised(call)
    kept = {call.output: weight for call, weight in found.items() if weight is not None}
    use_quantised(graph, kept)
    _lower_scaled_products(graph)


def _quantised(call: IrCall) -> Quantised | None:
    """The weight in our format, or None if its zero points do not fold into 8-bit codes.

    With None, the runtime dequantises the weight on every run.
    """
    codes, scale, zero = call.args["input"], call.args["scale"], call.args["zero_point"]
    (count, depth), (block_rows, group) = codes.shape, call.args["block_size"]
    if not (is_constant(codes) and is_constant(scale) and (zero is None or is_constant(zero))):
        return None
    if block_rows != 1 or (group != depth and group % GROUP_STEP):
        return None
    if zero is not None and zero.dtype.is_floating_point:
        return None

    def by_group(values: IrTensor, dtype: torch.dtype) -> IrTensor:
        shape = (count, depth // group)
        return derived(lambda v: v.reshape(shape).to(dtype), values, dtype=dtype, shape=shape)

    def centred(rows: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        wide = rows.to(torch.int32)
        return wide if zeros is None else wide - zeros.repeat_interleave(group, 1)

    def extremes(*rows: torch.Tensor) -> torch.Tensor:
        return torch.stack(centred(*rows).aminmax(dim=1), 1)

    sources = [codes] if zero is None else [codes, by_group(zero, torch.int32)]
    ranges: Any = by_rows(extremes, *sources, dtype=torch.int32, columns=2)
    reach = max(int(torch.maximum(c + 1, -c).max()) for c in chunks(ranges.constant.load()))
    if reach > 128:
        return None
    packed = reach <= 8 and group % GROUP_STEP == 0
    return assemble(centred, sources, by_group(scale, torch.float32), group, packed)


def _lower_scaled_products(graph: IrGraph) -> None:
    """`Int8WeightOnlyConfig` arrives as `mm(x, codes.T.to(float)) * scales`."""
    producers, found = graph.producers(), {}
    for call in graph.calls:
        product = producers.get(call.args["self"]) if call.name == "aten.mul.Tensor" else None
        if product is None or product.name != "aten.mm.default":
            continue
        codes = _transposed_codes(product.args["mat2"], producers)
        scales, factor = _constant_behind(call.args["other"], producers), call.args["other"]
        if codes and scales and factor.shape == codes.shape[:1]:
            flat = derived(torch.flatten, scales, dtype=torch.float32, shape=factor.shape)
            weight = IrTensor(call.output.dtype, codes.shape)
            found[weight] = Quantised(codes, flat, codes.shape[1])
            call.name, call.origins = "aten.linear.default", product.origins + call.origins
            call.args = {"input": product.args["self"], "weight": weight, "bias": None}
    use_quantised(graph, found)


def _transposed_codes(matrix: IrTensor, producers: Mapping[Any, IrCall]) -> IrTensor | None:
    cast = producers.get(matrix)
    if cast is None or not has_trait(cast.name, Trait.CAST) or not matrix.dtype.is_floating_point:
        return None
    turn = producers.get(cast.args["self"])
    if turn is None or turn.name != "aten.permute_copy.default" or turn.args["dims"] != [1, 0]:
        return None
    codes = turn.args["self"]
    return codes if is_constant(codes) and codes.dtype == torch.int8 and codes.numel else None


def _constant_behind(value: Any, producers: Mapping[Any, IrCall]) -> IrTensor | None:
    while (call := producers.get(value)) and call.name == _VIEW:
        value = call.args["self"]
    return value if is_constant(value) and value.dtype.is_floating_point else None
