"""Keeps complex products on the GPU, as arithmetic on a last axis of real and imaginary parts.

Some rotary embeddings are written with complex numbers. Only those that the graph makes from real
tensors are followed; any other complex call stays on the CPU.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from vulkan_backend.fx import nodes
from vulkan_backend.fx.editing import insert_call

aten = torch.ops.aten

_ALONG_AN_AXIS = aten.unsqueeze.default, aten.slice.Tensor, aten.select.int


def complex_to_pairs(node: Node) -> None:
    """The result is a `view_as_complex` of its pairs, which the next call looks through."""
    if node.target is aten.view_as_real.default and (pairs := _pairs_behind(node.args[0])):
        node.replace_all_uses_with(pairs)
    elif _dtype(node) == torch.complex64 and (pairs := _computed(node)):
        node.replace_all_uses_with(insert_call(node, aten.view_as_complex.default, pairs))


def _dtype(value: Any) -> torch.dtype | None:
    return getattr(nodes.example(value), "dtype", None)


def _pairs_behind(value: Any) -> Any:
    is_view = isinstance(value, Node) and value.target is aten.view_as_complex.default
    return value.args[0] if is_view and _dtype(value) == torch.complex64 else None


def _computed(node: Node) -> Node | None:
    call = partial(insert_call, node)
    times = partial(call, aten.mul.Tensor)

    def joined(*parts: Node) -> Node:
        return call(aten.cat.default, [call(aten.unsqueeze.default, p, -1) for p in parts], -1)

    if node.target is aten.polar.default:
        length, angle = node.args
        return joined(
            *(times(length, call(f, angle)) for f in (aten.cos.default, aten.sin.default))
        )
    if node.target in _ALONG_AN_AXIS and (pairs := _pairs_behind(node.args[0])):
        _, axis, *rest = nodes.arguments(node).values()
        return call(node.target, pairs, axis - (axis < 0), *rest)
    if node.target is not aten.mul.Tensor:
        return None
    first, other = sorted(node.args, key=lambda factor: not _pairs_behind(factor))
    if not (pairs := _pairs_behind(first)):
        return None
    if others := _pairs_behind(other):
        a, b, c, d = (call(aten.select.int, x, -1, at) for x in (pairs, others) for at in (0, 1))
        real = call(aten.sub.Tensor, times(a, c), times(b, d))
        return joined(real, call(aten.add.Tensor, times(a, d), times(b, c)))
    if isinstance(other, int | float):
        return times(pairs, other)
    if _dtype(other) == torch.float32:
        return times(pairs, call(aten.unsqueeze.default, other, -1))
    return None
