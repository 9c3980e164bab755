"""What an FX node says, in the ATen or the edge dialect, and how to add one that says it too."""

import operator
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.programs import fake_mode_of
from vulkan_backend.ir.graph import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def overload(node: Node) -> Any:
    """The node's torch operator, or None for Python functions and control flow."""
    return schemas.as_overload(node.target) if node.op == "call_function" else None


def overload_name(op: Any) -> str:
    """The name in a VK00 graph, where a view goes by the name of its copying twin."""
    if op is torch.ops.aten.sym_size.int:
        return "sym_size.int"
    namespace, name, kind = schemas.name_parts(op)
    return f"{namespace}.{name}{'_copy' if op.is_view else ''}.{kind}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def operator_name(node: Node) -> str:
    op = overload(node)
    return overload_name(op) if op else getattr(node.target, "__name__", str(node.target))


def is_getitem(node: Node) -> bool:
    return node.op == "call_function" and node.target is operator.getitem


def arguments(node: Node) -> dict[str, Any]:
    """Every schema argument by name, in schema order, with defaults filled in."""
    op = overload(node)
    if op is None:
        return {str(index): arg for index, arg in enumerate(node.args)}
    found = {}
    for index, parameter in enumerate(schemas.parameters(op)):
        if index < len(node.args):
            arg = node.args[index]
        else:
            arg = node.kwargs.get(parameter.name, parameter.default_value)
        if isinstance(arg, list | tuple):
            arg = list(arg)
        elif parameter.N and arg is not None:
            arg = [arg] * parameter.N
        found[parameter.name] = arg
    return found


def example(arg: Any) -> Any:
    """The fake tensor or symbol that stands for an argument; a literal stands for itself."""
    if isinstance(arg, list | tuple):
        return [example(item) for item in arg]
    return arg.meta.get("val") if isinstance(arg, Node) else arg


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or {}
    path = str(next(reversed(stack.values()), ("",))[0])
    return "" if path.startswith(programs.NO_MODULE) else path


def is_model_code(filename: str) -> bool:
    # Generated code is numbered by how much the process has traced before.
    return not filename.startswith((_TORCH, _OURS, "<eval_with_key>"))


def origin(node: Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if is_model_code(frame[0])]
    source = f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""
    return Origin(node.name, node.meta.get("debug_handle"), module_path(node), source)


def first_source(node: Node) -> Any:
    """torch's record of the traced node that this one was decomposed from, if any."""
    source, sources = None, node.meta.get("from_node")
    while sources:
        source, sources = sources[-1], sources[-1].from_node
    return source


def assign_debug_handles(module: GraphModule) -> None:
    """Number the calls as ExecuTorch does: the pieces of one decomposed node share a handle."""
    handles: dict[str, int] = {}
    for index, part in enumerate(graph_modules(module)):
        for node in part.graph.nodes:
            if node.op not in ("placeholder", "output"):
                name = (first_source(node) or node).name
                node.meta["debug_handle"] = handles.setdefault(f"{index}.{name}", len(handles) + 1)


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """The module and the bodies of its control flow, at any depth."""
    found = [module]
    for node in module.graph.find_nodes(op="get_attr"):
        attribute = getattr(module, str(node.target), None)
        if isinstance(attribute, GraphModule):
            found += graph_modules(attribute)
    return found


def copy_module(module: GraphModule) -> GraphModule:
    """The same graph in new nodes. Unlike a deep copy, it shares the fake tensors."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node, copy in copies.items():
        copy.name = node.name  # Copying renames `input`, and a program's signature goes by names.
    names = [node.target for node in graph.find_nodes(op="get_attr")]
    return GraphModule({name: copy_module(getattr(module, name)) for name in names}, graph)


def operator_calls(graph: Graph) -> list[Node]:
    """The calls of one graph, without those that only pick one of another call's results."""
    return [node for node in graph.nodes if node.op == "call_function" and not is_getitem(node)]


def all_calls(module: GraphModule) -> list[Node]:
    graphs = [part.graph for part in graph_modules(module)]
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def needed_by(roots: list[Node]) -> set[Node]:
    """The nodes of one graph that these are computed from, themselves included."""
    live = set(roots)
    for node in reversed(roots[0].graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return live


def insert_call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call that is attributed to the same layer and source line as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    inherited = ("nn_module_stack", "stack_trace", "from_node", "debug_handle")
    node.meta = {key: before.meta[key] for key in inherited if key in before.meta}
    with _fake_mode(before.graph):
        node.meta["val"] = op(*example(args), **kwargs)
    return node


def _fake_mode(graph: Graph) -> Any:
    examples = (value for node in graph.nodes for value in leaves(example(node)))
    return next(fake_mode_of(value) for value in examples if isinstance(value, torch.Tensor))
