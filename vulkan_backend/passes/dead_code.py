"""Drop the calls that no result depends on. Unused inputs stay: the caller still passes them."""

from vulkan_backend.ir.graph import IrGraph


def remove_dead_code(graph: IrGraph) -> None:
    live, kept = set(graph.results()), []
    for call in reversed(graph.calls):
        if not live.isdisjoint(call.outputs):
            live.update(call.inputs())
            kept.append(call)
    graph.calls = kept[::-1]
