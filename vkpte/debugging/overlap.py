"""Pair the outputs of a runtime with those from ahead of time, by their debug handles."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from serialization import InputError

Handles = tuple[int, ...]


class Pair(NamedTuple):
    aot_handles: Handles
    aot_output: Any
    runtime_handles: Handles
    runtime_output: Any


def group_overlapping(
    aot: Iterable[Handles], runtime: Iterable[Handles]
) -> list[tuple[list[Handles], list[Handles]]]:
    """The connected components, where two entries are joined if they share a handle.

    Each is its entries from `aot` and from `runtime`, in the order given. One side may be empty.
    """
    entries = [(side, key) for side, keys in enumerate((aot, runtime)) for key in keys]
    parents = list(range(len(entries)))

    def root(entry: int) -> int:
        while parents[entry] != entry:
            parents[entry] = parents[parents[entry]]
            entry = parents[entry]
        return entry

    first: dict[Hashable, int] = {}
    for entry, (_, key) in enumerate(entries):
        if not isinstance(key, tuple):
            raise InputError(f"the key {key!r} is not a tuple of debug handles")
        for handle in key:
            parents[root(entry)] = root(first.setdefault(handle, entry))
    groups: dict[int, tuple[list[Handles], list[Handles]]] = {}
    for entry, (side, key) in enumerate(entries):
        groups.setdefault(root(entry), ([], []))[side].append(key)
    return list(groups.values())


def map_outputs(
    aot: Mapping[Handles, Any],
    runtime: Mapping[Handles, Any],
    alike: Callable[[Any, Any], bool] | None = None,
) -> list[Pair]:
    """For each component that has both sides: its merged handles, and each side's last output.

    Both maps must be in the order of execution. An output is an array, a tensor, a number, or a
    list of those, from which the first suitable one is taken. A component is left out if its last
    outputs differ in shape or dtype, or else if `alike(aot_output, runtime_output)` is false.
    """
    pairs, alike = [], alike or _same_form
    for ours, theirs in group_overlapping(aot, runtime):
        if not (ours and theirs):
            continue
        candidates = ((a, b) for a in _each(aot[ours[-1]]) for b in _each(runtime[theirs[-1]]))
        if found := next((both for both in candidates if alike(*both)), None):
            pairs.append(Pair(_merged(ours), found[0], _merged(theirs), found[1]))
    return pairs


def _merged(keys: list[Handles]) -> Handles:
    return tuple(sorted({handle for key in keys for handle in key}))


def _each(output: Any) -> list[Any]:
    outputs = output if isinstance(output, list | tuple) else [output]
    return [item for item in outputs if item is not None]


def _same_form(first: Any, second: Any) -> bool:
    return _form(first) == _form(second)


def _form(output: Any) -> tuple[tuple[int, ...], str]:
    """The same for a numpy array and a torch tensor that are alike."""
    dtype = getattr(output, "dtype", type(output).__name__)
    return tuple(getattr(output, "shape", ())), str(dtype).removeprefix("torch.")
