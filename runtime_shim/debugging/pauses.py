"""Finds the points in a trace's dispatches at which each call's results can be looked at."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from runtime_shim.compiler.compilation import Trace
from runtime_shim.compiler.fusion.launch_list import FusedCopy
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.tensor import Scratch, Storage, Tensor, carried, same_elements


@dataclass(frozen=True)
class Pause:
    calls: tuple[int, ...]
    """The last one gives the results. Those before it were fused into it, and leave none."""
    results: dict[int, Tensor]
    end: int
    """How many dispatches have run by then."""
    is_new: bool
    """False for a view, which shares the memory of a result that has had its turn."""


def pauses_of(graph: Graph, trace: Trace) -> list[Pause]:
    """The first is at the inputs. The rest follow the order of the calls."""
    assert trace.details is not None
    writers: dict[Storage, list[int]] = defaultdict(list)
    for position, dispatch in enumerate(trace.dispatches):
        for window in dispatch.windows:
            if window and window.written:
                writers[window.storage].append(position)
    given = zip(graph.source.input_ids, trace.inputs, strict=True)
    pauses = [Pause((), {i: t for i, t in given if isinstance(t, Tensor)}, 0, True)]
    inputs = set(trace.storages[0])
    fused_away: dict[int, tuple[int, ...]] = {}
    for step in graph.steps:
        earlier = (call for index in graph.leaves(step.args) for call in fused_away.get(index, ()))
        calls, end = (*sorted(set(earlier)), step.call), pauses[-1].end
        results, is_new = {}, False
        for index, declared in trace.details.results[step.call].items():
            tensor = _after_copies(declared, trace.details.fused_copies)
            if tensor is None or not tensor.count:
                continue
            storage = tensor.storage
            if isinstance(storage, Scratch) and storage not in writers and storage not in inputs:
                fused_away[index] = calls
                continue
            own = [at for at in writers.get(storage, ()) if step.call in trace.dispatches[at].calls]
            # A buffer, or the target of a fused copy, is written by other calls too.
            is_whole = isinstance(storage, Scratch) and tensor is declared
            last = max(writers.get(storage, ()) if is_whole else own, default=-1)
            results[index], is_new = tensor, is_new or bool(own) or last >= end
            end = max(end, last + 1)
        if results or step.output not in fused_away:
            pauses.append(Pause(calls, results, end, is_new))
    return pauses


def _after_copies(tensor: Tensor, fused_copies: Mapping[Storage, FusedCopy]) -> Tensor | None:
    """Where a result lies now that the copies of it are fused away, if a view can say."""
    while copy := fused_copies.get(tensor.storage):
        moved = same_elements(copy.source, tensor) and carried(copy.target, copy.source, tensor)
        if not moved:
            return None
        tensor = moved
    return tensor
