"""Exercises for the kernels whose threads share a row: norms, reductions, sorts and attention."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from vkpte.doctor.exercise import Exercise, Term


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def softmax(
    e: Exercise, rows: int, length: int, dtype: DTypeLike = np.float32, axis: int = 1
) -> None:
    x = e.input(e.floats(rows, length, dtype=dtype, scale=2))
    y = e.call("aten._softmax.default", x, axis, False, shape=(rows, length), dtype=dtype)
    e.expect(y, lambda: _softmax(x.exact.swapaxes(axis, 1)).swapaxes(axis, 1))


def layer_norm(e: Exercise, rows: int, length: int) -> None:
    x = e.input(e.floats(rows, length) + 3)
    weight, bias = e.constant(e.floats(length)), e.constant(e.floats(length))
    results = [((rows, length), np.float32), *[((rows, 1), np.float32)] * 2]
    arguments = x, [length], weight, bias, 1e-5
    y, _, _ = e.call_for_several("aten.native_layer_norm.default", *arguments, results=results)

    def answer() -> np.ndarray:
        centred = x.exact - x.exact.mean(-1, keepdims=True)
        deviation = np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
        return np.asarray(centred / deviation * weight.exact + bias.exact)

    e.expect(y, answer)


def rms_norm(e: Exercise, rows: int, length: int) -> None:
    x, weight = e.input(e.floats(rows, length)), e.constant(e.floats(length))
    y = e.call("et_vk.rms_norm.default", x, weight, 1e-5, shape=(rows, length))
    e.expect(y, lambda: x.exact * weight.exact / np.sqrt((x.exact**2).mean(-1)[:, None] + 1e-5))


def total(e: Exercise, rows: int, length: int, axis: int = 1) -> None:
    x = e.input(e.floats(rows, length) + 1)
    y = e.call("aten.sum.dim_IntList", x, [axis], False, None, shape=[(length, rows)[axis]])
    e.expect(y, lambda: x.exact.sum(axis))


def argmax(e: Exercise, rows: int, length: int) -> None:
    x = e.input(e.floats(rows, length))
    y = e.call("aten.argmax.default", x, 1, False, shape=[rows], dtype=np.int64)
    e.expect(y, lambda: x.exact.argmax(1))


def running_sum(e: Exercise, rows: int, length: int) -> None:
    x = e.input(e.integers(-99, 99, rows, length))
    y = e.call("aten.cumsum.default", x, 1, None, shape=(rows, length), dtype=np.int64)
    e.expect(y, lambda: x.exact.cumsum(1))


def running_float_sum(e: Exercise, rows: int, length: int) -> None:
    x = e.input(e.floats(rows, length))
    y = e.call("aten.cumsum.default", x, 1, None, shape=(rows, length))
    e.expect(y, lambda: x.exact.cumsum(1))


def largest(e: Exercise, rows: int, length: int, k: int | None) -> None:
    """The top `k` of each row, or with None all of it in order."""
    x = e.input(e.random.permutation(rows * length).reshape(rows, length).astype(np.float32))
    results = [((rows, k or length), dtype) for dtype in (np.float32, np.int64)]
    if k is None:
        values, places = e.call_for_several("aten.sort.default", x, 1, True, results=results)
    else:
        arguments = x, k, 1, True, True
        values, places = e.call_for_several("aten.topk.default", *arguments, results=results)
    e.expect(values, lambda: -np.sort(-x.exact)[:, :k], exact=True)
    e.expect(places, lambda: np.argsort(-x.exact)[:, :k])


def max_pool(e: Exercise, channels: int, side: int) -> None:
    x, out = e.input(e.floats(1, channels, side, side)), (side - 3) // 2 + 1
    geometry = [3, 3], [2, 2], [0, 0], [1, 1], False
    results = [((1, channels, out, out), dtype) for dtype in (np.float32, np.int64)]
    y, _ = e.call_for_several("aten.max_pool2d_with_indices.default", x, *geometry, results=results)
    windows = sliding_window_view(x.array, (3, 3), (2, 3))[:, :, ::2, ::2]
    e.expect(y, lambda: windows.max((4, 5)), exact=True)


def _heads(
    e: Exercise, heads: int, length: int, keys: int, depth: int, dtype: DTypeLike
) -> list[Term]:
    """A query, and a key and a value that each pair of heads shares."""
    shapes = (heads, length), (heads // 2, keys), (heads // 2, keys)
    return [e.input(e.floats(1, *shape, depth, dtype=dtype)) for shape in shapes]


def _attended(query: Term, key: Term, value: Term, bias: np.ndarray) -> np.ndarray:
    keys, values = (t.exact.repeat(2, 1) for t in (key, value))
    scores = query.exact @ keys.swapaxes(2, 3) / np.sqrt(keys.shape[-1])
    return np.asarray(_softmax(scores + bias) @ values)


def _up_to(positions: np.ndarray, keys: int) -> np.ndarray:
    return np.where(np.arange(keys) <= positions[:, None], 0, -np.inf)


def attention(
    e: Exercise, heads: int, length: int, depth: int, causal: bool, dtype: DTypeLike = np.float32
) -> None:
    """Causal, or else with a bias."""
    query, key, value = _heads(e, heads, length, length, depth, dtype)
    bias = None if causal else e.input(e.floats(length, length, dtype=dtype))
    name = "aten.scaled_dot_product_attention.default"
    arguments = query, key, value, bias, 0.0, causal, None, True
    y = e.call(name, *arguments, shape=query.array.shape, dtype=dtype)
    e.flops += (2 if causal else 4) * heads * length**2 * depth

    def answer() -> np.ndarray:
        return _attended(
            query, key, value, bias.exact if bias else _up_to(np.arange(length), length)
        )

    e.expect(y, answer)


def windowed_attention(e: Exercise, heads: int, length: int, keys: int, depth: int) -> None:
    """With capped scores, a sink for each head, and some keys at minus infinity."""
    query, key, value = _heads(e, heads, length, keys, depth, np.float32)
    slots, cap = np.arange(keys), 2.0
    ends = np.arange(keys - length, keys, dtype=np.int32)[:, None]
    first, last, sink = e.input(ends - keys // 2), e.input(ends), e.input(e.floats(heads, 1, 1))
    bias = e.input(np.where(slots % 7, e.floats(keys), -np.inf).astype(np.float32))
    arguments = query, key, value, bias, 1.0, first, last, sink, cap
    y = e.call("attention.default", *arguments, shape=query.array.shape)

    def answer() -> np.ndarray:
        scores = cap * np.tanh(query.exact @ key.exact.repeat(2, 1).swapaxes(2, 3) / cap)
        powers = np.exp(scores + bias.exact) * ((slots >= first.array) & (slots <= last.array))
        weights = powers / (powers.sum(-1, keepdims=True) + np.exp(sink.exact))
        return np.asarray(weights @ value.exact.repeat(2, 1))

    e.expect(y, answer)


def cached_attention(
    e: Exercise, heads: int, length: int, keys: int, depth: int, dtype: DTypeLike = np.float32
) -> None:
    """The last few slots of the cache are not yet filled."""
    query, key, value = _heads(e, heads, length, keys, depth, dtype)
    positions = e.input(np.arange(keys - length - 3, keys - 3, dtype=np.int32))
    arguments = query, key, value, positions, None
    y = e.call("cached_attention.default", *arguments, shape=query.array.shape, dtype=dtype)
    e.flops += 4 * heads * length * keys * depth
    e.expect(y, lambda: _attended(query, key, value, _up_to(positions.array, keys)))


def fourier(e: Exercise, rows: int, length: int) -> None:
    real, imaginary = (e.input(e.floats(rows, length)) for _ in range(2))
    results = [((rows, length), np.float32)] * 2
    parts = e.call_for_several("fft.default", real, imaginary, False, 0.0, results=results)
    exact = np.fft.fft(real.exact + 1j * imaginary.exact)
    e.expect(parts[0], exact.real.copy)
    e.expect(parts[1], exact.imag.copy)


def gated_steps(e: Exercise, batch: int, width: int) -> None:
    """Two steps of a GRU."""
    gates, start = e.input(e.floats(2, batch, 3 * width)), e.input(e.floats(batch, width))
    weight = e.constant(e.floats(3 * width, width, scale=width**-0.5))
    results = [((2, batch, width), np.float32), ((batch, width), np.float32)]
    arguments = gates, start, start, weight, None, None, "gru", False
    states, _ = e.call_for_several("recurrent.default", *arguments, results=results)
    exact = [start.exact]
    for given in gates.exact:
        outer, own = np.split(given, 3, 1), np.split(exact[-1] @ weight.exact.T, 3, 1)
        reset, kept = (1 / (1 + np.exp(-outer[at] - own[at])) for at in (0, 1))
        new = np.tanh(outer[2] + reset * own[2])
        exact.append(new + kept * (exact[-1] - new))
    e.expect(states, lambda: np.stack(exact[1:]))
