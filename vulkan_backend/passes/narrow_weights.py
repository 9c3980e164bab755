"""Let a layer read a 16-bit or quantised weight itself, where the model widens it first."""

import functools
from collections.abc import Mapping

import torch

from serialization.operator_table import Trait, has_trait
from serialization.vk.operator_names import REPLACEABLE
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Value, is_constant
from vulkan_backend.passes.folding import fold
from vulkan_backend.passes.linear import is_plain_product, make_linear, transpose_of, untransposed
from vulkan_backend.quantise.pt2e import affine_weight, quantises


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
