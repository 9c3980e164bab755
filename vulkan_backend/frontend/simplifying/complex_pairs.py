"""Keeps complex numbers on the GPU, as arithmetic on their real and imaginary parts.

Each complex call is traced again as a function of those parts. Where a complex tensor comes from
or goes to the host, it is only viewed as pairs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vulkan_backend.compat import programs
from vulkan_backend.frontend.decompose import call_tracer
from vulkan_backend.frontend.simplifying.complex_rules import FOURIER, RULES, Parts
from vulkan_backend.fx import nodes
from vulkan_backend.fx.editing import insert_call

aten = torch.ops.aten


def lower_complex(module: GraphModule, anywhere: bool) -> None:
    """Unless `anywhere`, it follows only what the graph makes of real tensors, and leaves FFTs."""
    graph = module.graph
    calls = [
        n
        for n in graph.nodes
        if n.target in RULES and any(map(_is_complex, (n, *n.all_input_nodes)))
    ]
    if not calls:
        return
    parts: dict[Node, tuple[Node, Node]] = {}
    with call_tracer(module) as trace:
        if trace is None:
            return  # The report then lists these calls as on the CPU.
        for node in calls:
            foreign = [n for n in node.all_input_nodes if _is_complex(n) and n not in parts]
            if not anywhere and (foreign or node.target in FOURIER):
                continue
            for source in foreign:
                pairs = insert_call(node, aten.view_as_real.default, source)
                real, imaginary = (
                    insert_call(node, aten.select.int, pairs, -1, at) for at in (0, 1)
                )
                parts[source] = real, imaginary
            result = _traced(node, parts, trace)
            if isinstance(result, Node):
                node.replace_all_uses_with(result)
            elif result:
                columns = [insert_call(node, aten.unsqueeze.default, part, -1) for part in result]
                pairs = insert_call(node, aten.cat.default, columns, -1)
                whole = insert_call(node, aten.view_as_complex.default, pairs)
                node.replace_all_uses_with(whole)
                parts[whole] = result[0], result[1]


def real_constant(placeholder: Node, tensor: torch.Tensor) -> torch.Tensor:
    """A complex weight as pairs, if it is only read as such. Its placeholder changes to match."""
    users = list(placeholder.users)
    if not users or any(user.target is not aten.view_as_real.default for user in users):
        return tensor
    placeholder.meta["val"] = nodes.example(users[0])
    for user in users:
        user.replace_all_uses_with(placeholder)
        user.graph.erase_node(user)
    return torch.view_as_real(tensor.detach().resolve_conj())


def _is_complex(node: Node) -> bool:
    return getattr(nodes.example(node), "dtype", None) in (torch.complex64, torch.complex128)


def _traced(node: Node, parts: dict[Node, tuple[Node, Node]], trace: Callable[..., Any]) -> Any:
    """Its real result or its two parts, as new nodes before it. None if its rule declines."""
    olds = node.all_input_nodes
    sources = [part for old in olds for part in parts.get(old, [old])]
    dtype = nodes.example(node).dtype

    def call(*values: Any) -> Any:
        left = iter(values)
        given = {old: Parts(next(left), next(left)) if old in parts else next(left) for old in olds}
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        result = RULES[node.target](*args, **kwargs)
        if isinstance(result, Parts):
            both = torch.broadcast_tensors(result.real, result.imag)
            return (
                [part.to(dtype.to_real()) for part in both]
                if dtype.is_complex
                else both[0].to(dtype)
            )
        return None if result is NotImplemented else result.to(dtype)

    template = trace(call, nodes.example(sources))
    made = dict(zip(template.graph.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        for piece in (piece for piece in template.graph.nodes if piece.op == "call_function"):
            made[piece] = node.graph.node_copy(piece, made.__getitem__)
            made[piece].meta = programs.meta_of_piece(node, piece)
    return map_arg(template.graph.output_node().args[0], made.__getitem__)
