"""Finds a decoder's key-value caches, which need only be as long as the text so far.

A cache is a buffer that is written only at the positions that an input gives, and read only by
attention that looks no further than those positions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.in_place import in_place_calls
from runtime_shim.player.state import State
from serialization.vk.operator_names import full_names

# Where each form of attention has the last key that a row sees. Keys and values are 1 and 2.
_LAST = {"cached_attention.default": 3, "attention.default": 6}
_VIEWS = full_names("expand_copy slice_copy:Tensor unsqueeze_copy view_copy")


class CachePair(NamedTuple):
    """One attention's keys and values, whose slots lie along the last axis but one."""

    keys: State
    values: State
    positions: int
    """Which of the graph's inputs says where they are written."""


def find_caches(graph: Graph) -> list[CachePair]:
    producers = {step.output: step for step in graph.steps}
    in_place = in_place_calls(graph)

    def source(index: int) -> int:
        """The value whose elements a view repeats. A file's views may form a cycle."""
        for _ in graph.steps:
            if (step := producers.get(index)) is None or step.name not in _VIEWS or not step.args:
                break
            index = step.args[0]
        return index

    def written(index: int, positions: int) -> State | None:
        """The buffer, if `index` is its new value after a write at `positions`."""
        step = producers.get(index)
        if step is None or step.call not in in_place or step.name != "aten.index_put.default":
            return None
        state, indices = graph.states[step.args[0]], list(graph.leaves(step.args[1:2]))
        if not indices or len(indices) != state.tensor.rank - 1:
            return None
        whole = all(graph.source.values[each] is None for each in indices[:-1])
        return state if whole and source(indices[-1]) == positions else None

    def pairs() -> Iterator[CachePair]:
        for step in graph.steps:
            if len(step.args) <= (at := _LAST.get(step.name, len(step.args))):
                continue
            positions, both = source(step.args[at]), step.args[1:3]
            keys, values = (written(index, positions) for index in both)
            # Each is read by this call and by its write-back, and by nothing else.
            alone = all(graph.readers[index] == 2 for index in both)
            if keys and values and alone and positions in graph.source.input_ids:
                yield CachePair(keys, values, graph.source.input_ids.index(positions))

    return list(pairs()) if graph.states else []
