"""The CPU kernels that need no torch: size and integer arithmetic, views, casts and copies.

Each takes the leading arguments of its call, and the interpreter casts the result to the dtype of
the call's last value. Arrays are never changed once made, so a view serves as a copy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from serialization import pte
from serialization.debug_info import describe_check
from serialization.dtypes import ScalarType
from serialization.errors import InputError
from serialization.size_arithmetic import COMPARISONS, HOST_ONLY, INTEGER, SizeFunction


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
_INTEGER_KERNELS: dict[str, tuple[int, Callable[..., Any]]] = {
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
    """Integer arithmetic in numpy, for the values that pass the device's 32 bits.

    It serves a call only if all its operands are int64 or bool. Others have torch's rules for
    types.

    How many arguments the kernel takes, and the kernel; or None if none suits this call.
    """
    name = method.operators[call.operator]
    base = name.removeprefix("aten::").partition(".")[0]
    kernel = (3, _divide) if name in _DIVISIONS else _INTEGER_KERNELS.get(base)

    def is_whole(index: int) -> bool:
        value = method.values[index]
        if isinstance(value, pte.References):
            return all(map(is_whole, value.items))
        if isinstance(value, pte.PteTensor):
            return value.layout.scalar_type in (ScalarType.int64, ScalarType.bool)
        return not isinstance(value, float)

    return kernel if kernel and all(map(is_whole, call.args)) else None


def _same(value: Any) -> Any:
    return value


def _copy(target: np.ndarray, source: Any) -> np.ndarray:
    return np.broadcast_to(source, target.shape)


def _expand(x: np.ndarray, size: list[int]) -> np.ndarray:
    padded = (1,) * (len(size) - x.ndim) + x.shape
    return np.broadcast_to(x, [old if n == -1 else n for old, n in zip(padded, size, strict=True)])


def _index(x: np.ndarray, dim: int, index: int | slice) -> np.ndarray:
    return x[(slice(None),) * range(x.ndim)[dim] + (index, Ellipsis)]


def _slice(x: np.ndarray, dim: int, start: int | None, end: int | None, step: int) -> np.ndarray:
    return _index(x, dim, slice(start, end, step))


def _squeeze(x: np.ndarray, dims: list[int]) -> np.ndarray:
    return x.squeeze(tuple(dim for dim in dims if x.ndim and x.shape[dim] == 1))


def _repeated_indices(repeats: np.ndarray) -> np.ndarray:
    if (repeats < 0).any():
        raise ValueError("repeats must not be negative")
    return np.repeat(np.arange(len(repeats)), repeats)


def _size_product(a: Any, b: Any) -> Any:
    # Python's integers have no limit, so a loop of products would fill the memory.
    if isinstance(product := a * b, int) and product.bit_length() > 64:
        raise OverflowError(f"{a} * {b} does not fit 64 bits")
    return product


def _check(condition: Any, message: str, layer: str = "") -> np.ndarray:
    if not np.all(condition):
        raise InputError(f"{describe_check(message, layer)}: the condition is false")
    return np.zeros_like(condition, bool)


def append_row(stack: np.ndarray | None, row: np.ndarray, index: int, rows: int) -> np.ndarray:
    """Rows 0 to `index` of a loop's result. Earlier rows are kept in place, not copied."""
    if index == 0 or stack is None or stack.base is None:
        storage = np.zeros((rows, *row.shape), row.dtype)
    else:
        storage = stack.base
    storage[index] = row
    return storage[: index + 1]


def _as_pairs(x: np.ndarray) -> np.ndarray:
    return np.stack([x.real, x.imag], -1)


def _as_complex(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).view(np.result_type(x, np.complex64))[..., 0]


_ARITHMETIC = INTEGER | COMPARISONS | HOST_ONLY | {"mul": SizeFunction(2, _size_product)}

KERNELS: dict[str, tuple[int, Callable[..., Any]]] = {
    **{f"executorch_prim::{name}.Scalar": kernel for name, kernel in _ARITHMETIC.items()},
    "executorch_prim::mod.int": INTEGER["mod"],
    "executorch_prim::et_view.default": (2, np.reshape),
    "aten::sym_size.int": (2, lambda x, dim: x.shape[dim]),
    "aten::sym_numel.default": (1, np.size),
    "aten::_local_scalar_dense.default": (1, lambda x: x.item()),
    "aten::copy_.default": (2, _copy),
    "aten::copy.out": (2, _copy),
    "aten::_to_copy.out": (1, _same),
    "aten::alias_copy.out": (1, _same),
    "aten::clone.out": (1, _same),
    "aten::detach_copy.out": (1, _same),
    "aten::lift_fresh_copy.out": (1, _same),
    "aten::expand_copy.out": (2, _expand),
    "aten::nonzero.out": (1, np.argwhere),
    "aten::permute_copy.out": (2, np.transpose),
    "aten::repeat_interleave.Tensor_out": (1, _repeated_indices),
    "aten::select_copy.int_out": (3, _index),
    "aten::slice_copy.Tensor_out": (5, _slice),
    "aten::squeeze_copy.dim_out": (2, lambda x, dim: _squeeze(x, [dim])),
    "aten::squeeze_copy.dims_out": (2, _squeeze),
    "aten::t_copy.out": (1, np.transpose),
    "aten::transpose_copy.int_out": (3, lambda x, a, b: x.swapaxes(a, b) if x.ndim else x),
    "aten::unsqueeze_copy.out": (2, np.expand_dims),
    "aten::view_as_complex_copy.out": (1, _as_complex),
    "aten::view_as_real_copy.out": (1, _as_pairs),
    "aten::view_copy.out": (2, np.reshape),
    "dim_order_ops::_clone_dim_order.out": (1, _same),
    "dim_order_ops::_to_dim_order_copy.out": (1, _same),
    "dim_order_ops::_empty_dim_order.out": (1, np.zeros),
    "vkpte::check.out": (2, _check),
    "vkpte::check_number.out": (3, _check),
}
"""For each operator: how many arguments its kernel takes, and the kernel."""

APPEND_ROW = "executorch_prim::et_copy_index.tensor"
