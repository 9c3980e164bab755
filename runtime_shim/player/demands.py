"""Decides during a run which experts and rows are wanted, so that no others are loaded."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from runtime_shim.compiler.launch import Demand
from runtime_shim.compiler.tensor import Tensor


class Demands:
    """For one run. `read` gives a tensor's elements, once all submitted work has ended."""

    def __init__(self, read: Callable[[Tensor], np.ndarray]) -> None:
        self._read = read
        self._indices: dict[Tensor, list[int]] = {}

    def is_met(self, demand: Demand) -> bool:
        if demand.indices not in self._indices:
            self._indices[demand.indices] = np.unique(self._read(demand.indices)).tolist()
        indices = self._indices[demand.indices]
        return bisect_left(indices, demand.start) < bisect_left(indices, demand.stop)
