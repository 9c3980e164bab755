"""Turn a product with a constant matrix into `linear`, whose weight the runtime prepacks.

A layer reads a 16-bit or quantised weight itself, where the model widens it first.
"""

import functools
from collections.abc import Mapping

import torch

from serialization.operator_table import Trait, has_trait
from serialization.vk.operator_names import REPLACEABLE
from vulkan_backend.ir.constant import SMALL_BYTES
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Value, derived, is_constant
from vulkan_backend.passes.folding import fold
from vulkan_backend.quantise.pt2e import affine_weight, quantises


def matmul_to_linear(graph: IrGraph) -> None:
    producers, users = graph.producers(), graph.users()
    products = {call for call in graph.calls if is_plain_product(call)}
    transposed: dict[IrTensor, IrTensor] = {}
    for call in graph.calls:
        if call not in products:
            continue
        right = call.args["mat2"]
        # Folding leaves `weight.T` alone when the weight is tied.
        weight = untransposed(right, producers)
        weight = weight if is_constant(weight) else transposed.get(right)
        if weight is None and is_constant(right):
            shared = any(
                user not in products or user.args["mat2"] is not right for user in users[right]
            )
            if right.nbytes <= SMALL_BYTES or not shared:
                weight = transposed[right] = transpose_of(right)
        if weight is not None:
            make_linear(call, weight)


def make_linear(product: IrCall, weight: IrTensor) -> None:
    args, biased = product.args, product.name == "aten.addmm.default"
    left, bias = (args["mat1"], args["self"]) if biased else (args["self"], None)
    product.name, product.evaluate = "aten.linear.default", None
    product.args = {"input": left, "weight": weight, "bias": bias}


def transpose_of(matrix: IrTensor) -> IrTensor:
    return derived(torch.t, matrix, dtype=matrix.dtype, shape=matrix.shape[::-1])


def is_plain_product(call: IrCall) -> bool:
    if call.name not in ("aten.mm.default", "aten.addmm.default"):
        return False
    if not call.output.dtype.is_floating_point:
        return False
    if call.name == "aten.mm.default":
        return True
    bias = call.args["self"]
    unscaled = call.args["alpha"] == 1 and call.args["beta"] == 1
    return unscaled and not bias.dynamic and bias.shape == call.output.shape[1:]


def untransposed(matrix: IrTensor, producers: Mapping[Value, IrCall]) -> IrTensor | None:
    """The `x` behind `x.T`."""
    if (call := producers.get(matrix)) is None:
        return None
    swapped = call.name == "aten.permute_copy.default" and call.args["dims"][0] % 2 == 1
    return call.args["self"] if swapped or call.name == "aten.t_copy.default" else None


def expose_quantised_weights(graph: IrGraph) -> None:
    """Bring quantised weights to one form: constant codes, dequantised straight into a layer.

    A model may quantise its weights on every call, and `to_edge` takes a linear layer apart.
    """
    producers, kept = graph.producers(), []
    for call in graph.calls:
        if quantises(call.name) and all(map(is_constant, call.inputs())):
            fold(call)
            continue
        kept.append(call)
        weight = untransposed(call.args["mat2"], producers) if is_plain_product(call) else None
        if weight in producers and affine_weight(producers[weight]):
            make_linear(call, weight)
    graph.calls = kept


def read_narrow_weights(graph: IrGraph) -> None:
    """Drop the cast. The kernels widen each element as they load it, with the same result."""
    producers, transposed = graph.producers(), functools.cache(transpose_of)
    for call in graph.calls:
        if call.name in ("aten.linear.default", "aten.embedding.default"):
            if weight := _narrow(call.args["weight"], producers):
                # Folding it now would give a 16-bit result, or fail on the mixed types.
                call.args["weight"], call.evaluate = weight, None
        elif is_plain_product(call):
            right = call.args["mat2"]
            if (weight := _narrow(right, producers)) and is_constant(weight):
                make_linear(call, transposed(weight))
            elif weight := _narrow(untransposed(right, producers), producers):
                make_linear(call, weight)


def _narrow(value: IrTensor | None, producers: Mapping[Value, IrCall]) -> IrTensor | None:
    """The 16-bit constant that `value` is the float32 form of."""
    cast = producers.get(value) if value else None
    if cast is None or not has_trait(cast.name, Trait.CAST) or cast.output.dtype != torch.float32:
        return None
    weight: IrTensor = cast.args["self"]
    is_stored = is_constant(weight) or getattr(producers.get(weight), "name", "") == REPLACEABLE
    return weight if is_stored and weight.dtype in (torch.bfloat16, torch.float16) else None
