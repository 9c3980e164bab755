"""Bring the weights that torchao or PT2E has quantised to our own quantised layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from serialization.operator_table import DEQUANTISE, Trait, has_trait
from vulkan_backend.ir.constant import chunks
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, derived, is_constant
from vulkan_backend.quantise.blocks import GROUP_STEP, Quantised, assemble, by_rows
from vulkan_backend.quantise.convolutions import as_matrix, convolutions_of, use_codes
from vulkan_backend.quantise.layers import only_layers_read, use_quantised
from vulkan_backend.quantise.pt2e import AffineWeight, affine_weight

_VIEW, _EMBEDDING = "aten.view_copy.default", "aten.embedding.default"


def lower_torchao(graph: IrGraph) -> None:
    """This must run before folding, which would turn small quantised weights back into floats.

    A large weight that fits no layer here keeps its codes, and is dequantised on every run.
    """
    users, found = graph.users(), {}
    for call in graph.calls:
        weight = affine_weight(call)
        matrix = weight and only_layers_read(call.output, users[call.output])
        if weight and matrix and (stored := _for_layers(weight)):
            found[call.output] = stored
    use_quantised(graph, found)
    _lower_scaled_products(graph)


def lower_torchao_convolutions(graph: IrGraph) -> None:
    users = graph.users()
    for call in graph.calls:
        weight = affine_weight(call)
        calls = convolutions_of(call.output, users[call.output]) if weight else []
        if weight and calls and (stored := _for_convolution(weight, calls[0])):
            use_codes(calls, stored)


def look_up_codes(graph: IrGraph) -> None:
    """Let an embedding whose table is still dequantised whole dequantise only the rows it takes."""
    producers, calls = graph.producers(), []
    for call in graph.calls:
        source = producers.get(call.args["weight"]) if call.name == _EMBEDDING else None
        weight = source and affine_weight(source)
        by_row = weight and weight.block[0] in (1, weight.codes.shape[0])
        calls += _look_up(call, weight) if weight and by_row else [call]
    graph.calls = calls


def _look_up(call: IrCall, weight: AffineWeight) -> list[IrCall]:
    result, group, calls = call.output, weight.block[1], []

    def rows(table: IrTensor) -> IrTensor:
        taken = IrTensor(table.dtype, (*result.shape[:-1], table.shape[1]), "", result.dynamic)
        calls.append(IrCall(_EMBEDDING, call.args | {"weight": table}, [taken], call.origins))
        return taken

    def parameters(values: IrTensor) -> IrTensor:
        return rows(weight.spread(values, (1, group), torch.float32))

    args = {
        "input": rows(weight.codes),
        "block_size": [*[1] * (len(result.shape) - 1), group],
        "scale": parameters(weight.scales),
        "zero_point": weight.zeros and parameters(weight.zeros),
    }
    return [*calls, IrCall(DEQUANTISE, args, call.outputs, call.origins)]


def _for_layers(weight: AffineWeight) -> Quantised | None:
    (count, depth), (block_rows, group) = weight.codes.shape, weight.block
    if block_rows not in (1, count) or (group != depth and group % GROUP_STEP):
        return None
    scales = weight.spread(weight.scales, (1, group), torch.float32)
    zeros = weight.zeros and weight.spread(weight.zeros, (1, group), weight.zeros.dtype)
    return _centred(weight.codes, scales, zeros, may_pack=group % GROUP_STEP == 0)


def _for_convolution(weight: AffineWeight, call: IrCall) -> Quantised | None:
    """None unless each output has one scale."""
    shape, axis = weight.codes.shape, int(call.args["transposed"])
    block = (*shape[:axis], 1, *shape[axis + 1 :])
    if weight.block not in (shape, block):
        return None
    outputs = call.output.shape[1]

    def by_output(values: IrTensor, dtype: torch.dtype) -> IrTensor:
        # A transposed convolution's groups share them.
        repeats, once = outputs // shape[axis], weight.spread(values, block, dtype)
        return derived(
            lambda v: v.reshape(-1, 1).repeat(repeats, 1), once, dtype=dtype, shape=(outputs, 1)
        )

    scales = by_output(weight.scales, torch.float32)
    zeros = weight.zeros and by_output(weight.zeros, weight.zeros.dtype)
    return _centred(as_matrix(weight.codes, call), scales, zeros, may_pack=False)


def _centred(
    codes: IrTensor, scales: IrTensor, zeros: IrTensor | None, may_pack: bool
) -> Quantised | None:
    """The matrix in our format, or None if its zero points do not fold into 8-bit codes.

    `scales` and `zeros` are [rows, groups].
    """
    group = codes.shape[1] // scales.shape[1]

    def centred(rows: torch.Tensor, *zero: torch.Tensor) -> torch.Tensor:
        wide = rows.to(torch.int32)
        return wide - zero[0].to(torch.int32).repeat_interleave(group, 1) if zero else wide

    def extremes(*rows: torch.Tensor) -> torch.Tensor:
        return torch.stack(centred(*rows).aminmax(dim=1), 1)

    if zeros and not all(torch.equal(part, part.round()) for part in _chunks(zeros)):
        return None
    sources = [codes, zeros] if zeros else [codes]
    ranges = by_rows(extremes, *sources, dtype=torch.int32, columns=2)
    reach = max(int(torch.maximum(part + 1, -part).max()) for part in _chunks(ranges))
    if reach > 128:
        return None
    return assemble(centred, sources, scales, group, may_pack and reach <= 8)


def _chunks(values: IrTensor) -> Sequence[torch.Tensor]:
    assert values.constant is not None
    return list(chunks(values.constant.load()))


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
