"""Exercises for the kernels that treat each element alone: formulas, casts and indexing."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from vkpte.doctor.exercise import Exercise

_COUNT = 1001

FUNCTIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float, float]] = {
    "exp": (np.exp, -3, 3),
    "log": (np.log, 0.01, 9),
    "rsqrt": (lambda x: x**-0.5, 0.1, 9),
    "tanh": (np.tanh, -99, 99),
    "erf": (np.vectorize(math.erf), -4, 4),
    "sin": (np.sin, 0, 131072),  # A rotary embedding's angles go as far as its positions.
    "cos": (np.cos, 0, 131072),
}
"""Each with the range of its arguments."""


def function(e: Exercise, name: str) -> None:
    formula, low, high = FUNCTIONS[name]
    x = e.input(e.random.uniform(low, high, _COUNT).astype(np.float32))
    e.expect(e.call(f"aten.{name}.default", x, shape=[_COUNT]), lambda: formula(x.exact))


def power(e: Exercise) -> None:
    x, y = e.input(e.floats(_COUNT)), e.input(e.integers(0, 4, _COUNT, dtype=np.float32))
    e.expect(e.call("aten.pow.Tensor_Tensor", x, y, shape=[_COUNT]), lambda: x.exact**y.exact)


def whole_quotients(e: Exercise) -> None:
    """A quotient that is a little too small loses 1 when it is rounded down."""
    divisors, quotients = (e.integers(1, 999, _COUNT, dtype=np.float32) for _ in range(2))
    x, y = e.input(divisors * quotients), e.input(divisors)
    e.expect(e.call("aten.div.Tensor", x, y, shape=[_COUNT]), lambda: quotients, exact=True)


def integer_division(e: Exercise) -> None:
    x = e.input(e.integers(-(2**30), 2**30, _COUNT))
    y = e.input(e.integers(-99, 99, _COUNT) | 1)
    quotient = e.call("aten.div.Tensor_mode", x, y, "floor", shape=[_COUNT], dtype=np.int32)
    e.expect(quotient, lambda: x.array // y.array)


def gate(e: Exercise, rows: int, length: int, dtype: DTypeLike = np.float32) -> None:
    """silu(x) * y + z, as one chain."""
    shape = rows, length
    x, y = (e.input(e.floats(*shape, dtype=dtype)) for _ in range(2))
    z = e.constant(e.floats(length, dtype=dtype))
    result = e.call("aten.silu.default", x, shape=shape, dtype=dtype)
    result = e.call("aten.mul.Tensor", result, y, shape=shape, dtype=dtype)
    result = e.call("aten.add.Tensor", result, z, 1, shape=shape, dtype=dtype)
    e.expect(result, lambda: x.exact / (1 + np.exp(-x.exact)) * y.exact + z.exact)


def narrowing(e: Exercise, rows: int, length: int, transposed: bool = False) -> None:
    """Once transposed, the two halves of a word come from distant threads."""
    x = e.input(e.floats(rows, length))
    order = [1, 0] if transposed else [0, 1]
    shape = [x.array.shape[axis] for axis in order]
    y = e.call("aten.permute_copy.default", x, order, shape=shape)
    y = e.call("aten._to_copy.default", y, shape=shape, dtype=np.float16)
    e.expect(y, lambda: x.array.transpose(order).astype(np.float16), exact=True)


def lookup(e: Exercise, rows: int, length: int) -> None:
    table, ids = e.input(e.floats(rows, length)), e.input(e.integers(0, rows, rows))
    y = e.call("aten.index_select.default", table, 0, ids, shape=(rows, length))
    e.expect(y, lambda: table.array[ids.array], exact=True)


def scatter_add(e: Exercise, slots: int, count: int, dtype: DTypeLike = np.float32) -> None:
    """Many values meet at each slot."""
    x, values = e.input(e.floats(slots, dtype=dtype)), e.input(e.floats(count, dtype=dtype))
    ids = e.input(e.integers(0, slots, count))
    y = e.call("aten.scatter_add.default", x, 0, ids, values, shape=[slots], dtype=dtype)
    e.expect(y, lambda: x.exact + np.bincount(ids.array, values.exact, slots))


def cache_write(e: Exercise, dtype: DTypeLike = np.float32) -> None:
    """A decoder's layer turns its new keys, and writes them and its values into their caches."""
    heads, slots, length, depth = 2, 19, 3, 16
    new, whole = (1, heads, length, depth), (1, heads, slots, depth)
    key, value = (e.input(e.floats(*new, dtype=dtype)) for _ in range(2))
    cos, sin = (e.input(e.floats(length, depth, dtype=dtype)) for _ in range(2))
    keys, values = (e.constant(e.floats(*whole, dtype=dtype)) for _ in range(2))
    places = e.input(e.random.permutation(slots)[:length].astype(np.int32))
    turned = e.call("rotary.default", key, cos, sin, shape=new, dtype=dtype)
    first, second = np.split(key.exact, 2, -1)
    rotated = key.exact * cos.exact + np.concatenate([-second, first], -1) * sin.exact
    for cache, rows, exact in (keys, turned, rotated), (values, value, value.exact):
        arguments = cache, [None, None, places], rows, False
        written = e.call("aten.index_put.default", *arguments, shape=whole, dtype=dtype)
        e.write_back(written, cache)
        answer = cache.exact
        answer[:, :, places.array] = exact
        e.expect(written, answer.copy)
