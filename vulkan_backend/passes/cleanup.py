"""Remove dead calls and those that change nothing, and put back the few the boundary needs."""

from serialization.operator_table import Trait, has_trait
from serialization.vk.operator_names import CHECK
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, copy_call

_COPIES = (
    "aten.alias_copy.default",
    "aten.clone.default",
    "dim_order_ops._clone_dim_order.default",
)
_RESHAPES = ("aten.view_copy.default", "aten.expand_copy.default", "aten.slice_copy.Tensor")


def remove_identities(graph: IrGraph) -> None:
    same: dict[IrTensor, IrTensor] = {}
    for call in graph.calls:
        if (source := _passed_through(call)) is not None:
            same[call.output] = same.get(source, source)
    graph.substitute(same)


def own_outputs(graph: IrGraph) -> None:
    """Give each tensor output a call that computes it, so it is no input, constant or state."""
    producers = graph.producers()
    for position, output in enumerate(graph.outputs):
        if isinstance(output, IrTensor) and output not in producers:
            graph.outputs[position] = own = output.like()
            graph.calls.append(copy_call(output, own))


def _passed_through(call: IrCall) -> IrTensor | None:
    source = call.args.get("src" if call.name == "aten.copy.default" else "self")
    if not isinstance(source, IrTensor) or call.returns_list:
        return None
    if call.name in _COPIES or has_trait(call.name, Trait.CAST):
        return source if source.dtype == call.output.dtype else None
    if call.name in _RESHAPES or call.name == "aten.copy.default":
        # Equal upper bounds say nothing about the sizes at run time.
        static = not (source.dynamic or call.output.dynamic)
        if static and (source.dtype, source.shape) == (call.output.dtype, call.output.shape):
            return source
    return None


def remove_dead_code(graph: IrGraph) -> None:
    """Drop the calls that no result or check needs. Unused inputs stay, as callers pass them."""
    live, kept = set(graph.results()), []
    for call in reversed(graph.calls):
        if call.name == CHECK or not live.isdisjoint(call.outputs):
            live.update(call.inputs())
            kept.append(call)
    graph.calls = kept[::-1]
