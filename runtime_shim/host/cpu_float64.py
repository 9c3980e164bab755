"""float64 arithmetic in numpy, since the device has only float32.

It serves a call that reads or writes a float64 tensor. Each kernel takes its schema's leading
arguments, and the interpreter casts the result to the call's own dtype.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from serialization import pte
from serialization.dtypes import ScalarType

Kernel = tuple[int, Callable[..., Any]]

_erf, _erfc = (np.vectorize(each, otypes=[np.float64]) for each in (math.erf, math.erfc))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x: Any) -> Any:
    return np.clip(x + 3, 0, 6) / 6


def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _divide(x: Any, y: Any, mode: str | None) -> Any:
    if mode == "floor":
        return np.floor_divide(x, y)
    return np.trunc(np.true_divide(x, y)) if mode else np.true_divide(x, y)


def _axes(x: np.ndarray, dims: Any) -> tuple[int, ...] | None:
    """As in torch, no axes mean all, and a tensor of rank 0 has an axis 0."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(dims) if dims and x.ndim else None


def _reduce(function: Callable[..., Any], x: Any, dims: Any = None, keep: bool = False) -> Any:
    return function(x, axis=_axes(x, dims), keepdims=keep)


def _arg_reduce(function: Callable[..., Any], x: Any, dim: int | None, keep: bool) -> Any:
    return function(x, axis=dim if x.ndim else None, keepdims=keep)


def _extreme(value: Callable[..., Any], index: Callable[..., Any], *args: Any) -> Any:
    return _reduce(value, *args), _arg_reduce(index, *args)


def _mean(x: Any, axis: Any, keepdims: bool) -> Any:
    total = np.sum(x, axis, np.float64, keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def _variance(x: Any, dims: Any, correction: float | None, keep: bool) -> Any:
    total = _reduce(np.sum, np.square(x - _reduce(_mean, x, dims, True)), dims, keep)
    count = x.size // max(total.size, 1)
    return total / max(count - (1 if correction is None else correction), 0)


def _shifted(x: Any, dim: int) -> Any:
    return x - _reduce(partial(np.max, initial=-np.inf), x, dim, True)


def _softmax(x: Any, dim: int) -> Any:
    weights = np.exp(_shifted(x, dim))
    return weights / _reduce(np.sum, weights, dim, True)


def _log_softmax(x: Any, dim: int) -> Any:
    shifted = _shifted(x, dim)
    return shifted - np.log(_reduce(np.sum, np.exp(shifted), dim, True))


def _normalise(x: Any, dims: Any, eps: float) -> tuple[Any, Any, Any]:
    mean, factor = _reduce(_mean, x, dims, True), (_variance(x, dims, 0, True) + eps) ** -0.5
    return (x - mean) * factor, mean, factor


def _affine(x: Any, weight: Any, bias: Any, trailing: int = 0) -> Any:
    along = (..., *[None] * trailing)
    x = x if weight is None else x * weight[along]
    return x if bias is None else x + bias[along]


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    result, *statistics = _normalise(x, list(range(-len(shape), 0)), eps)
    return _affine(result, weight, bias), *statistics


def _group_norm(
    x: Any, weight: Any, bias: Any, batch: int, _channels: int, _area: int, groups: int, eps: float
) -> Any:
    result, mean, factor = _normalise(x.reshape(batch, groups, -1), -1, eps)
    return _affine(result.reshape(x.shape), weight, bias, x.ndim - 2), mean[..., 0], factor[..., 0]


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: Any, eps: float
) -> Any:
    trailing = x.ndim - 2
    result = _affine(_affine(x, None, -mean, trailing), (variance + eps) ** -0.5, None, trailing)
    return _affine(result, weight, bias, trailing), np.empty(0), np.empty(0)


def _sort(x: Any, dim: int, descending: bool) -> Any:
    """A stable sort, in which NaN is the largest value."""
    rows = np.atleast_1d(x)
    keys = (-rows, ~np.isnan(rows)) if descending else (rows,)
    order = np.lexsort(keys, dim)
    return np.take_along_axis(rows, order, dim).reshape(x.shape), order.reshape(x.shape)


def _top(x: Any, count: int, dim: int, largest: bool) -> Any:
    return [np.take(np.atleast_1d(part), range(count), dim) for part in _sort(x, dim, largest)]


def _not_negative(index: np.ndarray) -> np.ndarray:
    """numpy would count a negative index from the end, where these operators refuse it."""
    if index.size and index.min() < 0:
        raise IndexError(f"index {index.min()} is out of range")
    return index


def _places(dim: int, index: np.ndarray) -> tuple[np.ndarray, ...]:
    """The elements that a gather reads, or a scatter writes."""
    places: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    places[dim] = _not_negative(index)
    return tuple(places)


def _key(indices: list[Any]) -> tuple[Any, ...]:
    masks = (i.astype(bool) if i is not None and i.dtype == np.uint8 else i for i in indices)
    return tuple(slice(None) if index is None else index for index in masks)


def _along(x: np.ndarray, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * range(x.ndim)[dim], index)


def _put(x: np.ndarray, key: tuple[Any, ...], values: Any, accumulate: bool = False) -> Any:
    result = x.copy()
    if accumulate:
        np.add.at(result, key, values)
    else:
        result[key] = values
    return result


def _scatter(x: Any, dim: int, index: Any, source: Any, accumulate: bool = False) -> Any:
    rows, index = np.atleast_1d(x, index)
    values = source[tuple(map(slice, index.shape))] if np.ndim(source) else source
    return _put(rows, _places(dim, index), values, accumulate)


def _slice_scatter(x: Any, source: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    return _put(x, _along(x, dim, slice(start, end, step)), source)


def _pad(x: np.ndarray, pad: list[int], value: float) -> Any:
    """`pad` lists both sides of each axis, from the last. A negative width crops."""
    sides = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    padded = np.pad(x, np.maximum(sides, 0), constant_values=value)
    return padded[tuple(slice(max(-a, 0), b if b < 0 else None) for a, b in sides)]


def _arange(start: float, end: float, step: float) -> Any:
    return start + step * np.arange(math.ceil((end - start) / step), dtype=np.float64)


def _cat(tensors: list[np.ndarray], dim: int) -> Any:
    # torch skips a tensor of shape [0], whatever the others' rank.
    return np.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


_SAME_NAME = """abs ceil cos cosh exp expm1 floor isinf isnan log log10 log1p log2 logical_not
    reciprocal sin sinh sqrt tan tanh trunc"""
_UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "asin", "atan")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acosh", "asinh", "atanh")},
    "erf": _erf,
    "erfc": _erfc,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "round.out": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "scalar_tensor": np.asarray,
    "sigmoid": _sigmoid,
    "sign": lambda x: np.sign(np.nan_to_num(x)),
    "silu": lambda x: x * _sigmoid(x),
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("copysign", "fmod", "maximum", "minimum", "remainder")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_xor")},
    "atan2": np.arctan2,
    "div": np.true_divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "mul": np.multiply,
    "ne": np.not_equal,
    "pow": np.float_power,
}
# A name without an overload stands for all those that are not listed.
_KERNELS: dict[str, Kernel] = {
    **{name: (1, function) for name, function in _UNARY.items()},
    **{name: (2, function) for name, function in _BINARY.items()},
    "add": (3, lambda x, y, alpha: x + alpha * y),
    "sub": (3, lambda x, y, alpha: x - alpha * y),
    "div.out_mode": (3, _divide),
    "div.Scalar_mode_out": (3, _divide),
    "clamp": (3, _clamp),
    "hardtanh": (3, _clamp),
    "elu": (
        4,
        lambda x, alpha, scale, rate: scale * np.where(x > 0, x, alpha * np.expm1(x * rate)),
    ),
    "gelu": (2, _gelu),
    "hardshrink": (2, lambda x, limit: np.where(np.abs(x) <= limit, 0, x)),
    "leaky_relu": (2, lambda x, slope: np.where(x > 0, x, x * slope)),
    "softplus": (3, lambda x, b, most: np.where(x * b > most, x, np.log1p(np.exp(x * b)) / b)),
    "where": (3, np.where),
    "masked_fill": (3, lambda x, mask, value: np.where(mask, value, x)),
    # Reductions and norms
    "amax": (3, partial(_reduce, np.max)),
    "amin": (3, partial(_reduce, np.min)),
    "any.all_out": (1, np.any),
    "any": (3, partial(_reduce, np.any)),
    "argmax": (3, partial(_arg_reduce, np.argmax)),
    "argmin": (3, partial(_arg_reduce, np.argmin)),
    "cumprod": (2, lambda x, dim: np.cumprod(np.atleast_1d(x), dim, np.float64)),
    "cumsum": (2, lambda x, dim: np.cumsum(np.atleast_1d(x), dim, np.float64)),
    "max.dim_max": (3, partial(_extreme, np.max, np.argmax)),
    "max.unary_out": (1, np.max),
    "mean.dtype_out": (1, partial(_reduce, _mean)),
    "mean.out": (3, partial(_reduce, _mean)),
    "min.dim_min": (3, partial(_extreme, np.min, np.argmin)),
    "min.unary_out": (1, np.min),
    "prod.int_out": (3, partial(_reduce, partial(np.prod, dtype=np.float64))),
    "prod.out": (1, partial(np.prod, dtype=np.float64)),
    "sort.values": (3, _sort),
    "sum.IntList_out": (3, partial(_reduce, partial(np.sum, dtype=np.float64))),
    "topk": (4, _top),
    "var.correction_out": (4, _variance),
    "_log_softmax": (2, _log_softmax),
    "_softmax": (2, _softmax),
    "_native_batch_norm_legit_no_training": (7, _batch_norm),
    "native_group_norm": (8, _group_norm),
    "native_layer_norm": (5, _layer_norm),
    # Creation, copies and indexing
    "arange.start_out": (3, _arange),
    "fill.Scalar_out": (2, lambda x, value: np.full(x.shape, value)),
    "full": (2, np.full),
    "full_like": (2, lambda x, value: np.full(x.shape, value)),
    "cat": (2, _cat),
    "constant_pad_nd": (3, _pad),
    "diagonal_copy": (4, np.diagonal),
    "flip": (2, lambda x, dims: np.flip(x, tuple(dims) if x.ndim else None)),
    "repeat": (2, np.tile),
    "split_with_sizes_copy": (3, lambda x, sizes, dim: np.split(x, np.cumsum(sizes)[:-1], dim)),
    "embedding": (2, lambda table, index: table[_not_negative(index)]),
    "gather": (3, lambda x, dim, index: np.atleast_1d(x)[_places(dim, np.atleast_1d(index))]),
    "index": (2, lambda x, indices: x[_key(indices)]),
    "index_put": (4, lambda x, indices, *rest: _put(x, _key(indices), *rest)),
    "index_select": (3, lambda x, dim, at: np.take(x, _not_negative(at).ravel(), dim)),
    "scatter.src_out": (4, _scatter),
    "scatter.value_out": (4, _scatter),
    "scatter_add": (4, partial(_scatter, accumulate=True)),
    "select_scatter": (4, lambda x, source, dim, at: _put(x, _along(x, dim, at), source)),
    "slice_scatter": (6, _slice_scatter),
}


def _widened(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fV":  # bfloat16's kind is "V".
        return value.astype(np.float64, copy=False)
    return value


def float64_kernel(method: pte.PteMethod, call: pte.KernelCall) -> Kernel | None:
    """How many arguments the kernel takes, and the kernel; or None if none suits this call."""
    namespace, _, name = method.operators[call.operator].partition("::")
    found = _KERNELS.get(name) or _KERNELS.get(name.partition(".")[0])
    if namespace != "aten" or found is None:
        return None

    def types(index: int) -> set[ScalarType]:
        value = method.values[index]
        if isinstance(value, pte.References):
            return {each for item in value.items if item >= 0 for each in types(item)}
        return {value.layout.scalar_type} if isinstance(value, pte.PteTensor) else set()

    used = {each for index in call.args for each in types(index)}
    if ScalarType.float64 not in used or any("complex" in each.name for each in used):
        return None
    count, kernel = found
    return count, lambda *args: kernel(*map(_widened, args))
