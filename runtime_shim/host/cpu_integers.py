"""Integer arithmetic in numpy, for the values that pass the device's 32 bits.

It serves a call only if all its operands are int64 or bool. Others have torch's rules for types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from serialization import pte
from serialization.dtypes import ScalarType


def _nonzero(divisor: Any) -> Any:
    if not np.all(divisor):
        raise ZeroDivisionError("integer division by zero")
    return divisor


def _divide(x: Any, y: Any, mode: str | None) -> Any:
    if mode is None:
        return np.true_divide(x, y)
    return np.floor_divide(x - np.fmod(x, y) if mode == "trunc" else x, _nonzero(y))


_BINARY: dict[str, Callable[..., Any]] = {
    "mul": np.multiply,
    "remainder": lambda x, y: np.remainder(x, _nonzero(y)),
    "fmod": lambda x, y: np.fmod(x, _nonzero(y)),
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_KERNELS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{name: (2, function) for name, function in _BINARY.items()},
    "add": (3, lambda x, y, alpha: x + alpha * y),
    "sub": (3, lambda x, y, alpha: x - alpha * y),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "bitwise_not": (1, np.invert),
    "where": (3, np.where),
    "cat": (2, np.concatenate),
    "cumsum": (2, np.cumsum),
    "sum": (3, lambda x, dims, keep: np.sum(x, tuple(dims) if dims else None, keepdims=keep)),
}
_DIVISIONS = "aten::div.out_mode", "aten::div.Scalar_mode_out"


def integer_kernel(method: pte.PteMethod, call: pte.KernelCall) -> tuple[int, Any] | None:
    """How many arguments the kernel takes, and the kernel; or None if none suits this call."""
    name = method.operators[call.operator]
    base = name.removeprefix("aten::").partition(".")[0]
    kernel = (3, _divide) if name in _DIVISIONS else _KERNELS.get(base)

    def is_whole(index: int) -> bool:
        value = method.values[index]
        if isinstance(value, pte.References):
            return all(map(is_whole, value.items))
        if isinstance(value, pte.PteTensor):
            return value.layout.scalar_type in (ScalarType.int64, ScalarType.bool)
        return not isinstance(value, float)

    return kernel if kernel and all(map(is_whole, call.args)) else None
