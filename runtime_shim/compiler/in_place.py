"""Finds the calls that may write straight into the buffer that they update."""

from runtime_shim.compiler.graph import Graph


def in_place_calls(graph: Graph) -> set[int]:
    """Those whose result replaces their first argument, a buffer that nothing else reads."""
    write_backs = {
        (step.args[0], step.output)
        for step in graph.steps
        if step.name == "aten.clone.default" and step.args and step.output in graph.states
    }
    return {
        step.call
        for step in graph.steps
        if step.args
        and (step.output, step.args[0]) in write_backs
        and graph.readers[step.args[0]] == 1
    }
