"""Writes `while_loop`, which ExecuTorch cannot, as a branch that the runtime goes back to.

    state = loop_start([test(values), *values], operands)
    new = cond(state[0], step, stay, [*state, *operands])
    result = loop_end(new, state, operands)

`step` runs the body and then the test. While `state[0]` holds, `loop_end` moves `new` into `state`
and jumps to just after `loop_start`. Both name the operands, so that their memory is not reused.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from serialization.errors import ExportError
from vulkan_backend.compat import own_operators, schemas
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

_CLONE = torch.ops.aten.clone.default


def is_loop_marker(node: Node) -> bool:
    return nodes.overload(node) in (own_operators.LOOP_START, own_operators.LOOP_END)


def while_loops(module: GraphModule) -> list[Node]:
    calls = nodes.operator_calls(module.graph)
    return [
        n for n in calls if schemas.is_control_flow(n.target) and n.target.name() == "while_loop"
    ]


def rewrite_loops(module: GraphModule) -> None:
    """In the module and in the bodies of its control flow, the innermost first."""
    for part in reversed(nodes.graph_modules(module)):
        for node in while_loops(part):
            _rewrite(part, node)


def _rewrite(module: GraphModule, loop: Node) -> None:
    *sources, values, operands = loop.args
    test, body = (getattr(module, source.target) for source in sources)
    if not all(isinstance(example, torch.Tensor) for example in nodes.example(values)):
        raise ExportError(f"the while_loop in {nodes.origin(loop)} carries a number; use a tensor")
    graph, tensors = module.graph, [n for n in operands if torch.is_tensor(nodes.example(n))]
    with graph.inserting_before(loop):
        going = _inline(module, f"{loop.name}_first", test, [*values, *operands])
    if not torch.is_tensor(nodes.example(going)):
        raise ExportError(f"the while_loop in {nodes.origin(loop)} must test a tensor")
    state = _items(loop, insert_call(loop, own_operators.LOOP_START, [going, *values], tensors))
    with graph.inserting_before(loop):
        branches = []
        for name, steps in ("step", (body, test)), ("stay", None):
            module.add_submodule(f"{loop.name}_{name}", _branch(state, operands, steps))
            branches.append(graph.get_attr(f"{loop.name}_{name}"))
        given = (*state, *operands)
        branch = graph.call_function(torch.ops.higher_order.cond, (state[0], *branches, given))
    branch.meta = {**loop.meta, "val": tuple(nodes.example(state))}
    end = insert_call(loop, own_operators.LOOP_END, _items(loop, branch), state, tensors)
    results = _items(loop, end)[1:]
    for user in list(loop.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    for node in loop, *sources:
        graph.erase_node(node)


def _items(before: Node, call: Node) -> list[Node]:
    count = len(nodes.example(call))
    return [insert_call(before, operator.getitem, call, at) for at in range(count)]


def _branch(
    state: list[Node], operands: Any, steps: tuple[GraphModule, GraphModule] | None
) -> GraphModule:
    module = GraphModule({}, Graph())
    given = []
    for at, source in enumerate([*state, *operands]):
        given.append(module.graph.placeholder(f"value_{at}"))
        given[-1].meta["val"] = nodes.example(source)
    results, others = given[: len(state)], given[len(state) :]
    if steps:
        values = _inline(module, "body", steps[0], [*results[1:], *others])
        results = [_inline(module, "test", steps[1], [*values, *others]), *values]
    output = module.graph.output(())
    output.args = (tuple(insert_call(output, _CLONE, result) for result in results),)
    module.recompile()
    return module


def _inline(module: GraphModule, prefix: str, inner: GraphModule, given: list[Any]) -> Any:
    """Copy a graph's calls to where `module`'s graph inserts. A lone test is no tuple."""
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), given, strict=True))
    result = module.graph.graph_copy(inner.graph, copies)
    for node in inner.graph.find_nodes(op="get_attr"):
        copies[node].target = f"{prefix}_{node.target}"
        module.add_submodule(copies[node].target, nodes.copy_module(getattr(inner, node.target)))
    is_test = not prefix.endswith("body")
    return result[0] if is_test and isinstance(result, list | tuple) else result
