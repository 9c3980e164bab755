"""Bring a program down to the table's operators, keeping whole what the GPU runs whole."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from serialization.operator_table import OPERATORS, Trait
from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.pytree import tree_flatten, tree_map_only, tree_unflatten
from vulkan_backend.compat.retrace import Retracer
from vulkan_backend.frontend.aliases import under_one_name
from vulkan_backend.frontend.decomposition.rules import RULES, RULES_BY_NAME
from vulkan_backend.frontend.decomposition.templates import Tracer, decompose_by_templates
from vulkan_backend.fx import nodes
from vulkan_backend.fx.support import refusal

Check = Callable[[Node], str | None]

_MANY_NODES = 150  # In a smaller program, too few calls are alike for templates to pay.


def _traced_operator(name: str) -> Any:
    """The operator that a traced graph calls. The table names a view after its copying twin."""
    namespace, base, overload = name.split(".")
    base = base.removesuffix("_copy") if OPERATORS[name].family == "View" else base
    return getattr(getattr(getattr(torch.ops, namespace), base), overload)


_KEPT = [_traced_operator(name) for name, entry in OPERATORS.items() if Trait.WHOLE in entry.traits]


def kept_operators(module: GraphModule, refusal: Check = refusal) -> list[Any]:
    """An operator is kept only if every call to it here is one that the GPU takes."""
    calls = [node for node in nodes.all_calls(module) if nodes.overload(node) in _KEPT]
    refused = {nodes.overload(node) for node in calls if refusal(node)}
    return [op for op in _KEPT if op not in refused]


def decompose(
    program: ExportedProgram, refusal: Check = refusal, own: Mapping[Any, Any] | None = None
) -> ExportedProgram:
    """A functional program with the same weights. It may be `program` itself.

    `own` has decompositions that come before ours, by operator.
    """
    calls, own = nodes.all_calls(program.graph_module), own or {}
    if all(_is_final(node, refusal) and nodes.overload(node) not in own for node in calls):
        return program
    kept = [op for op in kept_operators(program.graph_module, refusal) if op not in own]
    program = _retrace(under_one_name(program), kept, dict(own))
    still_kept = [op for op in kept_operators(program.graph_module, refusal) if op not in own]
    extra = _rescues(program.graph_module)
    if extra or not set(kept) <= set(still_kept):
        program = _retrace(program, still_kept, extra | dict(own))
    return program


def call_tracer(module: GraphModule) -> AbstractContextManager[Tracer | None]:
    """Traces a function of this graph's tensors, down to the table's operators."""
    examples = (value for node in module.graph.nodes for value in nodes.leaves(nodes.example(node)))
    mode = programs.fake_mode_of(next(x for x in examples if isinstance(x, torch.Tensor)))
    return _retracer().tracing_calls((), _KEPT, {}, mode)


@cache
def _retracer() -> Retracer:
    return Retracer(RULES)


def _retrace(program: ExportedProgram, kept: list[Any], extra: dict[Any, Any]) -> ExportedProgram:
    called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
    named = {op: RULES_BY_NAME[str(op)] for op in called if str(op) in RULES_BY_NAME}
    examples = nodes.example(program.graph.find_nodes(op="placeholder"))
    fake = next((each for each in examples if isinstance(each, torch.Tensor)), None)
    if fake is not None and len(program.graph.nodes) >= _MANY_NODES:

        def is_final(node: Node) -> bool:
            op = nodes.overload(node)
            stays = op not in _retracer().rules and nodes.operator_name(node) in OPERATORS
            return op in kept or (stays and op not in extra)

        mode = programs.fake_mode_of(fake)
        with _retracer().tracing_calls(called, kept, named | extra, mode) as trace:
            if trace and (decomposed := decompose_by_templates(program, is_final, trace)):
                return decomposed
    return _retracer().retrace(program, called, kept, named | extra)


def _is_final(node: Node, refusal: Check) -> bool:
    """Whether tracing again, which is most of a small export's time, would change nothing."""
    if nodes.is_getitem(node):
        return True
    op = nodes.overload(node)
    return not refusal(node) and (op in _KEPT or op not in _retracer().rules)


def _rescues(module: GraphModule) -> dict[Any, Any]:
    """Decompositions outside Core ATen's set that move a call from the CPU to the GPU."""
    rules, found = schemas.all_decompositions(), {}
    for node in nodes.all_calls(module):
        op = nodes.overload(node)
        if op in rules and op not in found and nodes.operator_name(node) not in OPERATORS:
            found[op] = _lands_on_gpu(node, rules[op])
    return {op: rules[op] for op, helps in found.items() if helps}


def _lands_on_gpu(node: Node, rule: Any) -> bool:
    flat, spec = tree_flatten(tree_map_only(Node, nodes.example, (node.args, node.kwargs)))
    slots = [index for index, arg in enumerate(flat) if isinstance(arg, torch.Tensor)]

    def apply(*tensors: torch.Tensor) -> Any:
        given = dict(zip(slots, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, arg) for i, arg in enumerate(flat)], spec)
        return rule(*args, **kwargs)

    table = {op: core for op, core in _retracer().rules.items() if op not in _KEPT}
    try:
        trace = programs.trace_function(apply, [flat[index] for index in slots], table)
        calls = nodes.all_calls(trace)
    except Exception:  # A rule that cannot handle these arguments just leaves the call as it is.
        return False
    return bool(calls) and all(nodes.is_getitem(call) or not refusal(call) for call in calls)
