"""Let a layer read a 16-bit weight itself, where the model widens it first."""

import torch

from serialization.operator_table import Trait, has_trait
from vulkan_backend.ir.graph import IrGraph, is_constant


def read_narrow_weights(graph: IrGraph) -> None:
    """Drop the cast. The kernels widen each element as they load it, with the same result."""
    producers = graph.producers()
    for call in graph.calls:
        if call.name not in ("aten.linear.default", "aten.embedding.default"):
            continue
        cast = producers.get(call.args["weight"])
        if (
            cast is None
            or not has_trait(cast.name, Trait.CAST)
            or cast.output.dtype != torch.float32
        ):
            continue
        weight = cast.args["self"]
        if is_constant(weight) and weight.dtype in (torch.bfloat16, torch.float16):
            # Folding it now would give a 16-bit result, or fail on the mixed types.
            call.args["weight"], call.evaluate = weight, None
