"""Cases for the kernels that treat each element alone: formulas, casts and indexing."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from vkpte.doctor.case import Case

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


def function(case: Case, name: str) -> None:
    formula, low, high = FUNCTIONS[name]
    x = case.input(case.random.uniform(low, high, _COUNT).astype(np.float32))
    case.expect(case.call(f"aten.{name}.default", x, shape=[_COUNT]), lambda: formula(x.exact))


def power(case: Case) -> None:
    x, y = (
        case.input(case.floats(_COUNT)),
        case.input(case.integers(0, 4, _COUNT, dtype=np.float32)),
    )
    case.expect(case.call("aten.pow.Tensor_Tensor", x, y, shape=[_COUNT]), lambda: x.exact**y.exact)


def whole_quotients(case: Case) -> None:
    """A quotient that is a little too small loses 1 when it is rounded down."""
    divisors, quotients = (case.integers(1, 999, _COUNT, dtype=np.float32) for _ in range(2))
    x, y = case.input(divisors * quotients), case.input(divisors)
    case.expect(case.call("aten.div.Tensor", x, y, shape=[_COUNT]), lambda: quotients, exact=True)


def integer_division(case: Case) -> None:
    x = case.input(case.integers(-(2**30), 2**30, _COUNT))
    y = case.input(case.integers(-99, 99, _COUNT) | 1)
    quotient = case.call("aten.div.Tensor_mode", x, y, "floor", shape=[_COUNT], dtype=np.int32)
    case.expect(quotient, lambda: x.array // y.array)


def gate(case: Case, rows: int, length: int, dtype: DTypeLike = np.float32) -> None:
    """silu(x) * y + z, as one chain."""
    shape = rows, length
    x, y = (case.input(case.floats(*shape, dtype=dtype)) for _ in range(2))
    z = case.constant(case.floats(length, dtype=dtype))
    result = case.call("aten.silu.default", x, shape=shape, dtype=dtype)
    result = case.call("aten.mul.Tensor", result, y, shape=shape, dtype=dtype)
    result = case.call("aten.add.Tensor", result, z, 1, shape=shape, dtype=dtype)
    case.expect(result, lambda: x.exact / (1 + np.exp(-x.exact)) * y.exact + z.exact)


def narrowing(case: Case, rows: int, length: int, transposed: bool = False) -> None:
    """Once transposed, the two halves of a word come from distant threads."""
    x = case.input(case.floats(rows, length))
    order = [1, 0] if transposed else [0, 1]
    shape = [x.array.shape[axis] for axis in order]
    y = case.call("aten.permute_copy.default", x, order, shape=shape)
    y = case.call("aten._to_copy.default", y, shape=shape, dtype=np.float16)
    case.expect(y, lambda: x.array.transpose(order).astype(np.float16), exact=True)


def lookup(case: Case, rows: int, length: int) -> None:
    table, ids = case.input(case.floats(rows, length)), case.input(case.integers(0, rows, rows))
    y = case.call("aten.index_select.default", table, 0, ids, shape=(rows, length))
    case.expect(y, lambda: table.array[ids.array], exact=True)


def scatter_add(case: Case, slots: int, count: int, dtype: DTypeLike = np.float32) -> None:
    """Many values meet at each slot."""
    x, values = (
        case.input(case.floats(slots, dtype=dtype)),
        case.input(case.floats(count, dtype=dtype)),
    )
    ids = case.input(case.integers(0, slots, count))
    y = case.call("aten.scatter_add.default", x, 0, ids, values, shape=[slots], dtype=dtype)
    case.expect(y, lambda: x.exact + np.bincount(ids.array, values.exact, slots))


def cache_write(case: Case, dtype: DTypeLike = np.float32) -> None:
    """A decoder's layer turns its new keys, and writes them and its values into their caches."""
    heads, slots, length, depth = 2, 19, 3, 16
    new, whole = (1, heads, length, depth), (1, heads, slots, depth)
    key, value = (case.input(case.floats(*new, dtype=dtype)) for _ in range(2))
    cos, sin = (case.input(case.floats(length, depth, dtype=dtype)) for _ in range(2))
    keys, values = (case.constant(case.floats(*whole, dtype=dtype)) for _ in range(2))
    places = case.input(case.random.permutation(slots)[:length].astype(np.int32))
    turned = case.call("rotary.default", key, cos, sin, shape=new, dtype=dtype)
    first, second = np.split(key.exact, 2, -1)
    rotated = key.exact * cos.exact + np.concatenate([-second, first], -1) * sin.exact
    for cache, rows, exact in (keys, turned, rotated), (values, value, value.exact):
        arguments = cache, [None, None, places], rows, False
        written = case.call("aten.index_put.default", *arguments, shape=whole, dtype=dtype)
        case.write_back(written, cache)
        answer = cache.exact
        answer[:, :, places.array] = exact
        case.expect(written, answer.copy)
