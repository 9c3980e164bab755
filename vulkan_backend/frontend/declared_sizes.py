"""The sizes that `dynamic_shapes` declares, and which of them no traced graph takes yet."""

import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from serialization.extras.conditions import Condition, Size
from serialization.extras.metadata import MethodInfo
from vulkan_backend.compat import pytree
from vulkan_backend.compat.dims import Declared

_SAMPLES = 4096

Point = tuple[int, ...]
"""A value for each variable."""


class Variable(NamedTuple):
    """Axes that change together, such as those of one Dim."""

    axes: Mapping[Size, Declared]
    values: range


class DeclaredSizes:
    def __init__(
        self, axes: Mapping[Size, Declared], inputs: Any, ties: Mapping[Size, Any]
    ) -> None:
        """`ties` has what tracing found of each dynamic axis. Hints that it tied stay together."""
        self._leaves, self._spec = pytree.tree_flatten(inputs)
        self._own = shapes_of(inputs)
        groups: dict[Any, dict[Size, Declared]] = defaultdict(dict)
        roots = {ties[a]: each.root for a, each in axes.items() if a in ties and each.root}
        for axis, each in axes.items():
            if each.root:
                groups[each.root][axis] = each
            elif axis in ties:
                groups[roots.get(ties[axis], ties[axis])][axis] = each
            elif not each.may_be_static:
                groups[axis][axis] = each
        self._variables = [self._variable(group) for group in groups.values()]

    def _variable(self, axes: Mapping[Size, Declared]) -> Variable:
        named = [each for each in axes.values() if each.root]
        if named:  # A hint that is tied to a Dim follows it.
            axes = {axis: each if each.root else named[0] for axis, each in axes.items()}
        highs = [each.high for each in axes.values() if each.high is not None]
        high = min(highs) if highs else max(self._own[axis] for axis in axes)
        return Variable(axes, range(max(1, *(each.low for each in axes.values())), high + 1))

    def sizes(self, point: Point) -> dict[Size, int]:
        pairs = zip(self._variables, point, strict=True)
        return self._own | {a: each.size(n) for v, n in pairs for a, each in v.axes.items()}

    def inputs(self, point: Point) -> Any:
        return resized(pytree.tree_unflatten(self._leaves, self._spec), self.sizes(point))

    def ones(self, point: Point) -> dict[Size, Declared]:
        """The axes that must be static at this point, since torch traces no symbol that is 1."""
        pairs = zip(self._variables, point, strict=True)
        return {a: each for v, n in pairs for a, each in v.axes.items() if n == 1}

    def gaps(self, graphs: Sequence[MethodInfo]) -> list[list[Point]]:
        """Points that no graph takes, smallest first, grouped by the conditions that they fail."""
        tests = [_tests(each) for each in graphs]
        groups = defaultdict(list)
        for point in sorted(set(self._points(graphs)), key=lambda point: (math.prod(point), point)):
            sizes = self.sizes(point)
            results = tuple(tuple(test.holds(sizes) for test in own) for own in tests)
            if not any(map(all, results)):
                groups[results].append(point)
        return sorted(groups.values(), key=len, reverse=True)

    def count(self, graph: MethodInfo, points: Sequence[Point]) -> int:
        """How many of these points the graph takes."""
        tests = _tests(graph)
        return sum(all(test.holds(sizes) for test in tests) for sizes in map(self.sizes, points))

    def always_holds(self, text: str) -> bool:
        """Whether the condition holds at every point, if there are few enough to try."""
        # A file takes a size of 1 wherever its least may have been raised to 2 by tracing.
        ranges = [
            range(v.values.start if v.values.start > 2 else 1, v.values.stop)
            for v in self._variables
        ]
        if math.prod(map(len, ranges)) > _SAMPLES:
            return False
        return all(map(Condition(text).holds, map(self.sizes, itertools.product(*ranges))))

    def _points(self, graphs: Sequence[MethodInfo]) -> Iterator[Point]:
        """All of them, or else those where a branch is likely, and a random sample."""
        ranges = [each.values for each in self._variables]
        if math.prod(map(len, ranges)) <= _SAMPLES:
            yield from itertools.product(*ranges)
            return
        chooser = random.Random(0)
        texts = " ".join(test.text for each in graphs for test in _tests(each))
        named = {int(n) + step for n in re.findall(r"\b\d+\b", texts) for step in (-1, 0, 1)}
        for _ in range(_SAMPLES):
            yield tuple(map(chooser.choice, ranges))
        for value in sorted({*range(1, _SAMPLES // 4), *named}):
            yield tuple(min(max(value, each[0]), each[-1]) for each in ranges)
            for at in (at for at, each in enumerate(ranges) if value in each):
                others = tuple(map(chooser.choice, ranges))
                yield (*others[:at], value, *others[at + 1 :])


def takes(graph: MethodInfo, inputs: Any) -> bool:
    sizes = shapes_of(inputs)
    return all(test.holds(sizes) for test in _tests(graph))


def _tests(graph: MethodInfo) -> list[Condition]:
    return [Condition(text) for text in (*graph.bounds(), *graph.conditions)]


def shapes_of(inputs: Any) -> dict[Size, int]:
    tensors = ((at, x) for at, x in enumerate(pytree.tree_leaves(inputs)) if torch.is_tensor(x))
    return {(at, axis): size for at, tensor in tensors for axis, size in enumerate(tensor.shape)}


def resized(inputs: Any, sizes: Mapping[Size, int]) -> Any:
    """The same inputs with these sizes. Each axis is cut, or goes on from its start again."""
    leaves, spec = pytree.tree_flatten(inputs)
    for (position, axis), size in sizes.items():
        if size != (own := (old := leaves[position]).shape[axis]) and own:
            leaves[position] = old.index_select(axis, torch.arange(size) % own)
            vars(leaves[position]).update(vars(old))  # `optional` marks a tensor there.
    return pytree.tree_unflatten(leaves, spec)
