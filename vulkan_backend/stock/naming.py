"""The default target: a call keeps its stock name only if the C++ runtime would get it right."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from serialization.stock.calls import judge, operands
from serialization.vk.graph import VkGraph
from serialization.vk.operator_names import PREFIX
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes
from vulkan_backend.ir.graph import IrCall, IrTensor


def prefix_own_forms(built: VkGraph, chain: Sequence[IrCall], sources: Iterable[Node]) -> None:
    """Prefix the calls that C++ would get wrong, so that it refuses the file at load.

    `sources` are the partition's FX calls.
    """
    resizable = all(map(can_resize, sources))
    for position, (written, call) in enumerate(zip(built.chain, chain, strict=True)):
        if call.name.startswith(PREFIX):
            continue
        values = [*call.inputs(), *call.outputs]
        resized = any(not isinstance(value, IrTensor) or value.dynamic for value in values)
        # The file declares bfloat16 tensors as float32, so `judge` cannot tell them apart.
        wide = any(
            isinstance(value, IrTensor) and value.dtype == torch.bfloat16 for value in values
        )
        if (
            wide
            or (resized and not resizable)
            or judge(call.name, operands(built, written), resized)
        ):
            built.chain[position] = replace(written, name=PREFIX + call.name)


def can_resize(node: Node) -> bool:
    """Whether C++ gets the result's sizes right. It assumes the bounds until an input differs."""
    tensors = (v for v in nodes.leaves(nodes.example(node)) if isinstance(v, torch.Tensor))
    return all(sizes.follows_inputs(size) for tensor in tensors for size in tensor.shape)
