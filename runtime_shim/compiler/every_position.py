"""From a decoder's graph, which gives its last token's logits, one that gives every token's.

A decoder picks the last position, and from there on treats each position alone: a head, and perhaps
a bias, an adapter or a cap. Without that pick, the same calls and weights check a draft.
"""

import copy
import dataclasses

from runtime_shim.compiler.graph import Graph, Step
from serialization.operator_table import Trait, family, has_trait
from serialization.vk.graph import VkTensor

_PICKS = "aten.select_copy.int", "aten.slice_copy.Tensor"
_ELEMENTWISE = "Unary", "Activation", "Binary"


def for_every_position(graph: Graph, most: int) -> Graph | None:
    """It gives [1, n, vocabulary] for up to `most` tokens. None if the graph ends otherwise."""
    values, outputs = graph.source.values, graph.source.output_ids
    producers = {step.output: step for step in graph.steps}
    tail: dict[int, Step] = {}
    pending = list(outputs)
    while pending:
        if (index := pending.pop()) in tail:
            continue
        if (step := producers.get(index)) is None or not _dims(graph, index):
            return None
        if _picks_last(graph, step):
            tail[index] = Step(step.call, "aten.alias_copy.default", step.args[:1], index)
            pending += step.args[:1] if _dims(graph, step.args[0])[1] == 1 else []
        elif _treats_rows_alone(step.name):
            tail[index] = step
            pending += [a for a in step.args if _dims(graph, a) and a not in graph.known]
        else:
            return None
    others = (arg for step in graph.steps if step.output not in tail for arg in step.args)
    if len(outputs) != 1 or not tail.keys().isdisjoint(graph.leaves(others)):
        return None
    wide, values = copy.copy(graph), list(values)
    for index in tail:
        value = values[index]
        assert isinstance(value, VkTensor)
        values[index] = dataclasses.replace(value, dims=(1, most, value.dims[-1]))
    wide.source = dataclasses.replace(graph.source, values=values)
    wide.steps = [tail.get(step.output, step) for step in graph.steps]
    return wide


def _dims(graph: Graph, index: int) -> tuple[int, ...]:
    value = graph.source.values[index]
    return value.dims if isinstance(value, VkTensor) else ()


def _picks_last(graph: Graph, step: Step) -> bool:
    """Whether it is x[:, -1] or x[:, -1:], of a tensor [1, positions, width]."""
    arguments = [graph.source.values[index] for index in step.args[1:3]]
    return step.name in _PICKS and arguments == [1, -1] and len(_dims(graph, step.args[0])) == 3


def _treats_rows_alone(name: str) -> bool:
    is_linear = "linear" in name and not any(word in name for word in ("routed", "bilinear"))
    return is_linear or family(name) in _ELEMENTWISE or has_trait(name, Trait.CAST)
