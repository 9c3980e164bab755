"""Turn a product with a constant matrix into `linear`, whose weight the runtime prepacks."""

from collections.abc import Mapping

import torch

from vulkan_backend.ir.constant import SMALL_BYTES
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Value, derived, is_constant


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
