"""Drop the calls that no result or check depends on. Unused inputs stay, as callers pass them."""

from serialization.vk.operator_names import CHECK
from vulkan_backend.ir.graph import IrGraph


def remove_dead_code(graph: IrGraph) -> None:
    live, kept = set(graph.results()), []
    for call in reversed(graph.calls):
        if call.name == CHECK or not live.isdisjoint(call.outputs):
            live.update(call.inputs())
            kept.append(call)
    graph.calls = kept[::-1]
