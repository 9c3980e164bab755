"""CPU operators from outside torch, as numpy functions: users' own, ours and torchvision's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_shim.host import linear_systems
from serialization import InputError
from serialization.vk.operator_names import user_operator


def _nms(boxes: np.ndarray, scores: np.ndarray, iou_threshold: float) -> np.ndarray:
    """The indices of the boxes that no better one overlaps, best first."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    left, kept = np.argsort(-scores, kind="stable"), []
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best)
        low = np.maximum(boxes[best, :2], boxes[left, :2])
        high = np.minimum(boxes[best, 2:], boxes[left, 2:])
        shared = np.prod(np.maximum(high - low, 0), axis=1)
        overlap = (shared / (areas[best] + areas[left] - shared)).astype(np.float64)
        left = left[~(overlap > iou_threshold)]
    return np.array(kept, np.int64)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torchvision.nms.default": _nms,
    "vkpte.solve.default": linear_systems.solve,
    "vkpte.cholesky.default": linear_systems.cholesky,
}


def register_function(name: str, function: Callable[..., Any]) -> None:
    """Run one of your own operators on the CPU, in the programs that are loaded from now on.

    Args:
        name: as torch has it, such as "mylib::blur" or "mylib::blur.overload".
        function: takes all the schema's arguments by position, with read-only numpy arrays for
            tensors, and returns an array or a tuple of them.
    """
    if not callable(function):
        raise InputError(f"the function for {name!r} is a {type(function).__name__}")
    _FUNCTIONS[user_operator(name)] = function


def function_for(kernel: str) -> Callable[..., Any] | None:
    """`kernel` is an out variant's name in a file, such as "mylib::blur.out"."""
    base, _, overload = kernel.replace("::", ".").rpartition(".")
    return _FUNCTIONS.get(f"{base}.{overload.removesuffix('out').rstrip('_') or 'default'}")


def read_only(value: Any) -> Any:
    """The interpreter shares arrays between values, and with the caller."""
    if isinstance(value, list | tuple):
        return [read_only(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def check_result(shape: tuple[int, ...], declared: Any) -> None:
    sizes = declared.layout.sizes
    within = len(shape) == len(sizes) and math.prod(shape) <= math.prod(sizes)
    if not (within if declared.dynamic else shape == sizes):
        raise ValueError(f"its function gave the shape {list(shape)}, and not {list(sizes)}")
