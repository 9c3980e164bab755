"""Chooses the smallest and the largest sizes at which to check a method, and resizes a sample."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from serialization.extras.conditions import Condition, Size
from serialization.extras.metadata import MethodInfo
from vulkan_backend.frontend.declared_sizes import resized

_FLOPS = 10**11
"""The arithmetic that one more call may cost: some ten seconds on a software driver."""
_BATCH_SHARE = 0.2  # A batch rarely changes a model's path, so it gets less.
_MOST_TOKENS = 2048  # Attention grows with the square of this, and the estimate leaves it out.
_FLOATS_PER_TOKEN = 256  # About what an image's patch or an audio frame holds.
_SHORT_TEXT = 16
_STEPS = 256  # How far from a bound to look for a size that meets the file's conditions.

Sizes = dict[Size, int]


def affordable_tokens(weights: Iterable[torch.Tensor], share: float = 1) -> int:
    """How many tokens one more call may have, if each token meets every weight once."""
    count = sum({weight.data_ptr(): weight.numel() for weight in weights}.values())
    return int(min(share * _FLOPS / max(2 * count, 1), _MOST_TOKENS))


class AllowedSizes:
    """The sizes that a method takes, around a sample of its flat inputs.

    Dynamic axes that have one size in the sample and one bound in the file change together.
    """

    def __init__(self, info: MethodInfo, sample: Sequence[Any]) -> None:
        self._inputs, self._sample = info.inputs, sample
        # One condition joins those of all the method's graphs, so it may be longer than a file's.
        self._conditions = [Condition(text, len(text)) for text in info.conditions]
        self._own: Sizes = {}
        groups: dict[tuple[int, int], list[Size]] = defaultdict(list)
        for position, value in enumerate(sample):
            for axis, size in enumerate(value.shape if torch.is_tensor(value) else ()):
                self._own[position, axis] = size
                low, high = self._bounds((position, axis))
                if size and low < high:
                    groups[size, high].append((position, axis))
        self._groups = list(groups.values())

    def extremes(self, weights: Sequence[torch.Tensor]) -> list[list[Any]]:
        """The sample at the smallest sizes, and at the largest that this machine can afford."""
        if not self._groups:
            return []
        smallest = largest = self._own
        for group in self._groups:
            low = max(1, *(self._bounds(size)[0] for size in group))
            smallest = self._first_allowed(smallest, group, range(low, self._own[group[0]]))
            largest = self._grown(largest, group, math.inf)
        chosen = [smallest, largest]
        if self._tokens(largest) > affordable_tokens(weights, _BATCH_SHARE):
            chosen = [smallest, *(self._grown_alone(group, weights) for group in self._groups)]
        distinct = {tuple(sizes.values()): sizes for sizes in chosen if sizes != self._own}
        return [list(resized(self._sample, sizes)) for sizes in distinct.values()]

    def largest(self, size: Size) -> int | None:
        """The largest that the file allows on a dynamic axis, or None for a fixed one."""
        group = next((group for group in self._groups if size in group), None)
        if group is None:
            return None
        allowed = range(self._bounds(size)[1], self._own[size], -1)
        return self._first_allowed(self._own, group, allowed, len(allowed))[size]

    def with_size(self, size: Size, value: int) -> list[Any]:
        """The sample with this on a dynamic axis, whether the file allows it or not."""
        group = next(group for group in self._groups if size in group)
        return list(resized(self._sample, self._own | dict.fromkeys(group, value)))

    def _bounds(self, size: Size) -> tuple[int, int]:
        item, axis = self._inputs[size[0]], size[1]
        return (
            (item.min_shape[axis], item.max_shape[axis])
            if item.min_shape and item.max_shape
            else (0, 0)
        )

    def _tokens(self, sizes: Sizes) -> float:
        def tokens(position: int) -> float:
            count = math.prod(n for (own, _), n in sizes.items() if own == position)
            return count / (_FLOATS_PER_TOKEN if self._sample[position].is_floating_point() else 1)

        return max(tokens(group[0][0]) for group in self._groups)

    def _grown_alone(self, group: list[Size], weights: Sequence[torch.Tensor]) -> Sizes:
        sizes, is_batch = self._own, group[0][1] == 0
        for other in self._groups if is_batch else ():
            if other[0][1] and not self._sample[other[0][0]].is_floating_point():
                sizes = self._first_allowed(sizes, other, range(_SHORT_TEXT, sizes[other[0]]))
        grown = self._grown(
            sizes, group, affordable_tokens(weights, _BATCH_SHARE if is_batch else 1)
        )
        return self._own if grown == sizes else grown

    def _grown(self, sizes: Sizes, group: list[Size], tokens: float) -> Sizes:
        own = sizes[group[0]]
        high = int(min(self._bounds(group[0])[1], own * tokens / max(self._tokens(sizes), 1e-9)))
        return self._first_allowed(sizes, group, range(high, own, -1))

    def _first_allowed(
        self, sizes: Sizes, group: list[Size], values: range, steps: int = _STEPS
    ) -> Sizes:
        """With the group at the first of these values that the file allows, or else unchanged."""
        for value in values[:steps]:
            changed = sizes | dict.fromkeys(group, value)
            is_within = all(value >= self._bounds(size)[0] for size in group)
            if is_within and all(condition.holds(changed) for condition in self._conditions):
                return changed
        return sizes
