"""Give linear layers and embeddings integer weights, which stay so on the device."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from serialization.stock.rules import INT4_EMBEDDING_STEP, INT4_OUTPUT_STEP
from serialization.vk.operator_names import (
    EMBEDDING_BLOCKS,
    LINEAR_BLOCKS,
    ROUTED_BLOCKS,
    ROUTED_LINEAR,
)
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, derived, is_constant
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.quantise.quantiser import Quantiser

_LINEAR, _EMBEDDING = "aten.linear.default", "aten.embedding.default"
_LAYERS = _LINEAR, _EMBEDDING, ROUTED_LINEAR


def quantise_weights(
    graph: IrGraph, quantiser: Quantiser, kept: Collection[IrTensor]
) -> dict[IrTensor, Quantised]:
    """Quantise each weight that only layers read. Any other would have to be stored twice."""
    chosen = {
        weight: quantiser.quantise(
            weight, max(user.args.get("experts", 1) for user in users if user)
        )
        for weight, users in graph.users().items()
        if isinstance(weight, IrTensor)
        and is_constant(weight)
        and weight not in kept
        and weight.dtype.is_floating_point
        and only_layers_read(weight, users)
    }
    use_quantised(graph, chosen)
    return chosen


def only_layers_read(matrix: IrTensor, users: Sequence[IrCall | None]) -> bool:
    """Whether the matrix serves as the weight of linear layers and embeddings, and nothing else."""
    return (
        len(matrix.shape) == 2
        and matrix.numel > 0
        and all(
            user is not None
            and user.name in _LAYERS
            and [name for name, arg in user.args.items() if arg is matrix] == ["weight"]
            for user in users
        )
    )


def use_quantised(graph: IrGraph, replacements: Mapping[IrTensor, Quantised]) -> None:
    """Rewrite the layers whose weights are the keys. A tied pair reads the same constants."""
    layers = [call for call in graph.calls if call.name in _LAYERS]
    layers = [call for call in layers if call.args["weight"] in replacements]
    multiplied = {replacements[call.args["weight"]] for call in layers if call.name == _LINEAR}
    rewritten = {}
    for call in layers:
        weight = replacements[call.args["weight"]]
        if weight.block_bits:
            rewritten[call] = [_in_blocks(call, weight)]
        elif call.name == _LINEAR:
            rewritten[call] = _linear(call, weight)
        elif call.name == ROUTED_LINEAR:
            call.args |= {"weight": weight.codes, "scales": weight.scales}
            call.args["group_size"] = weight.group
        else:
            rewritten[call] = [_embedding(call, weight, is_tied=weight in multiplied)]
    graph.calls = [new for call in graph.calls for new in rewritten.get(call, [call])]


def _in_blocks(call: IrCall, weight: Quantised) -> IrCall:
    name, order = {
        _LINEAR: (LINEAR_BLOCKS, "input weight bits group_size bias"),
        _EMBEDDING: (EMBEDDING_BLOCKS, "weight bits group_size indices"),
        ROUTED_LINEAR: (ROUTED_BLOCKS, "input weight routes experts bits group_size"),
    }[call.name]
    args = call.args | {"weight": weight.codes, "bits": weight.bits, "group_size": weight.group}
    return IrCall(name, {key: args[key] for key in order.split()}, call.outputs, call.origins)


def _linear(call: IrCall, weight: Quantised) -> list[IrCall]:
    bias, outputs = call.args["bias"], weight.codes.shape[0]
    args = {"input": call.args["input"], "weight": weight.codes, "scales": weight.scales}
    if weight.scales and len(weight.scales.shape) == 1:
        product = call.output if bias is None else call.output.like()
        calls = [IrCall("aten._weight_int8pack_mm.default", args, [product], call.origins)]
        if bias is not None:
            product.node = ""
            terms = {"self": product, "other": bias, "alpha": 1}
            calls.append(IrCall("aten.add.Tensor", terms, call.outputs, call.origins))
        return calls
    plain_bias = bias is None or (is_constant(bias) and bias.shape == (outputs,))
    # Shapes that the stock operator cannot take go under our own name, and need no padding.
    fits_kernel = weight.is_packed and plain_bias and outputs % INT4_OUTPUT_STEP == 0
    name = "et_vk.linear_q4gsw.default" if fits_kernel else "vkpte.linear_quantized.default"
    return [
        IrCall(name, args | {"group_size": weight.group, "bias": bias}, call.outputs, call.origins)
    ]


def _embedding(call: IrCall, weight: Quantised, is_tied: bool) -> IrCall:
    args: dict[str, Any] = {
        "weight": weight.codes,
        "scales": weight.scales,
        "group_size": weight.group,
        "indices": call.args["indices"],
    }
    # The stock embedding needs transposed scales, so it cannot share them with a linear layer.
    if is_tied or not weight.is_packed or call.output.shape[-1] % INT4_EMBEDDING_STEP:
        return IrCall("vkpte.embedding_quantized.default", args, call.outputs, call.origins)
    assert weight.scales
    scales = derived(torch.t, weight.scales, dtype=torch.float32, shape=weight.scales.shape[::-1])
    args |= {"scales": scales, "is_linear_weight": True}
    return IrCall("et_vk.embedding_q4gsw.default", args, call.outputs, call.origins)
