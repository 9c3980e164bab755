"""Add a call to an FX graph, with the metadata that the rest of export reads."""

from typing import Any

import torch
from torch.fx import Graph, Node

from vulkan_backend.compat.programs import fake_mode_of
from vulkan_backend.fx import nodes


def insert_call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call that is attributed to the same layer and source line as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    inherited = ("nn_module_stack", "stack_trace", "from_node", "debug_handle")
    node.meta = {key: before.meta[key] for key in inherited if key in before.meta}
    with _fake_mode(before.graph):
        node.meta["val"] = op(*nodes.example(args), **kwargs)
    return node


def _fake_mode(graph: Graph) -> Any:
    examples = (value for node in graph.nodes for value in nodes.leaves(nodes.example(node)))
    return next(fake_mode_of(value) for value in examples if isinstance(value, torch.Tensor))
