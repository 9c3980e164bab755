"""Cases for the kernels whose threads share a row: norms, reductions, sorts and attention."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from vkpte.doctor.case import Case, Term


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def softmax(
    case: Case, rows: int, length: int, dtype: DTypeLike = np.float32, axis: int = 1
) -> None:
    x = case.input(case.floats(rows, length, dtype=dtype, scale=2))
    y = case.call("aten._softmax.default", x, axis, False, shape=(rows, length), dtype=dtype)
    case.expect(y, lambda: _softmax(x.exact.swapaxes(axis, 1)).swapaxes(axis, 1))


def layer_norm(case: Case, rows: int, length: int) -> None:
    x = case.input(case.floats(rows, length) + 3)
    weight, bias = case.constant(case.floats(length)), case.constant(case.floats(length))
    results = [((rows, length), np.float32), *[((rows, 1), np.float32)] * 2]
    arguments = x, [length], weight, bias, 1e-5
    y, _, _ = case.call_for_several("aten.native_layer_norm.default", *arguments, results=results)

    def answer() -> np.ndarray:
        centred = x.exact - x.exact.mean(-1, keepdims=True)
        deviation = np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
        return np.asarray(centred / deviation * weight.exact + bias.exact)

    case.expect(y, answer)


def rms_norm(case: Case, rows: int, length: int) -> None:
    x, weight = case.input(case.floats(rows, length)), case.constant(case.floats(length))
    y = case.call("et_vk.rms_norm.default", x, weight, 1e-5, shape=(rows, length))
    case.expect(y, lambda: x.exact * weight.exact / np.sqrt((x.exact**2).mean(-1)[:, None] + 1e-5))


def total(case: Case, rows: int, length: int, axis: int = 1) -> None:
    x = case.input(case.floats(rows, length) + 1)
    y = case.call("aten.sum.dim_IntList", x, [axis], False, None, shape=[(length, rows)[axis]])
    case.expect(y, lambda: x.exact.sum(axis))


def argmax(case: Case, rows: int, length: int) -> None:
    x = case.input(case.floats(rows, length))
    y = case.call("aten.argmax.default", x, 1, False, shape=[rows], dtype=np.int64)
    case.expect(y, lambda: x.exact.argmax(1))


def running_sum(case: Case, rows: int, length: int) -> None:
    x = case.input(case.integers(-99, 99, rows, length))
    y = case.call("aten.cumsum.default", x, 1, None, shape=(rows, length), dtype=np.int64)
    case.expect(y, lambda: x.exact.cumsum(1))


def running_float_sum(case: Case, rows: int, length: int) -> None:
    x = case.input(case.floats(rows, length))
    y = case.call("aten.cumsum.default", x, 1, None, shape=(rows, length))
    case.expect(y, lambda: x.exact.cumsum(1))


def running_product(case: Case, rows: int, length: int) -> None:
    x = case.input(1 + case.floats(rows, length, scale=0.05))
    y = case.call("aten.cumprod.default", x, 1, None, shape=(rows, length))
    case.expect(y, lambda: x.exact.cumprod(1))


def largest(case: Case, rows: int, length: int, k: int | None) -> None:
    """The top `k` of each row, or with None all of it in order."""
    x = case.input(case.random.permutation(rows * length).reshape(rows, length).astype(np.float32))
    results = [((rows, k or length), dtype) for dtype in (np.float32, np.int64)]
    if k is None:
        values, places = case.call_for_several("aten.sort.default", x, 1, True, results=results)
    else:
        arguments = x, k, 1, True, True
        values, places = case.call_for_several("aten.topk.default", *arguments, results=results)
    case.expect(values, lambda: -np.sort(-x.exact)[:, :k], exact=True)
    case.expect(places, lambda: np.argsort(-x.exact)[:, :k])


def max_pool(case: Case, channels: int, side: int) -> None:
    x, out = case.input(case.floats(1, channels, side, side)), (side - 3) // 2 + 1
    geometry = [3, 3], [2, 2], [0, 0], [1, 1], False
    results = [((1, channels, out, out), dtype) for dtype in (np.float32, np.int64)]
    y, _ = case.call_for_several(
        "aten.max_pool2d_with_indices.default", x, *geometry, results=results
    )
    windows = sliding_window_view(x.array, (3, 3), (2, 3))[:, :, ::2, ::2]
    case.expect(y, lambda: windows.max((4, 5)), exact=True)


def _heads(
    case: Case, heads: int, length: int, keys: int, depth: int, dtype: DTypeLike
) -> list[Term]:
    """A query, and a key and a value that each pair of heads shares."""
    shapes = (heads, length), (heads // 2, keys), (heads // 2, keys)
    return [case.input(case.floats(1, *shape, depth, dtype=dtype)) for shape in shapes]


def _attended(query: Term, key: Term, value: Term, bias: np.ndarray) -> np.ndarray:
    keys, values = (t.exact.repeat(2, 1) for t in (key, value))
    scores = query.exact @ keys.swapaxes(2, 3) / np.sqrt(keys.shape[-1])
    return np.asarray(_softmax(scores + bias) @ values)


def _up_to(positions: np.ndarray, keys: int) -> np.ndarray:
    return np.where(np.arange(keys) <= positions[:, None], 0, -np.inf)


def attention(
    case: Case, heads: int, length: int, depth: int, causal: bool, dtype: DTypeLike = np.float32
) -> None:
    """Causal, or else with a bias."""
    query, key, value = _heads(case, heads, length, length, depth, dtype)
    bias = None if causal else case.input(case.floats(length, length, dtype=dtype))
    name = "aten.scaled_dot_product_attention.default"
    arguments = query, key, value, bias, 0.0, causal, None, True
    y = case.call(name, *arguments, shape=query.array.shape, dtype=dtype)
    case.flops += (2 if causal else 4) * heads * length**2 * depth

    def answer() -> np.ndarray:
        return _attended(
            query, key, value, bias.exact if bias else _up_to(np.arange(length), length)
        )

    case.expect(y, answer)


def windowed_attention(case: Case, heads: int, length: int, keys: int, depth: int) -> None:
    """With capped scores, a sink for each head, and some keys at minus infinity."""
    query, key, value = _heads(case, heads, length, keys, depth, np.float32)
    slots, cap = np.arange(keys), 2.0
    ends = np.arange(keys - length, keys, dtype=np.int32)[:, None]
    first, last, sink = (
        case.input(ends - keys // 2),
        case.input(ends),
        case.input(case.floats(heads, 1, 1)),
    )
    bias = case.input(np.where(slots % 7, case.floats(keys), -np.inf).astype(np.float32))
    arguments = query, key, value, bias, 1.0, first, last, sink, cap
    y = case.call("attention.default", *arguments, shape=query.array.shape)

    def answer() -> np.ndarray:
        scores = cap * np.tanh(query.exact @ key.exact.repeat(2, 1).swapaxes(2, 3) / cap)
        powers = np.exp(scores + bias.exact) * ((slots >= first.array) & (slots <= last.array))
        weights = powers / (powers.sum(-1, keepdims=True) + np.exp(sink.exact))
        return np.asarray(weights @ value.exact.repeat(2, 1))

    case.expect(y, answer)


def cached_attention(
    case: Case, heads: int, length: int, keys: int, depth: int, dtype: DTypeLike = np.float32
) -> None:
    """The last few slots of the cache are not yet filled."""
    query, key, value = _heads(case, heads, length, keys, depth, dtype)
    positions = case.input(np.arange(keys - length - 3, keys - 3, dtype=np.int32))
    arguments = query, key, value, positions, None
    y = case.call("cached_attention.default", *arguments, shape=query.array.shape, dtype=dtype)
    case.flops += 4 * heads * length * keys * depth
    case.expect(y, lambda: _attended(query, key, value, _up_to(positions.array, keys)))


def fourier(case: Case, rows: int, length: int) -> None:
    real, imaginary = (case.input(case.floats(rows, length)) for _ in range(2))
    results = [((rows, length), np.float32)] * 2
    parts = case.call_for_several("fft.default", real, imaginary, False, 0.0, results=results)
    exact = np.fft.fft(real.exact + 1j * imaginary.exact)
    case.expect(parts[0], exact.real.copy)
    case.expect(parts[1], exact.imag.copy)


def gated_steps(case: Case, batch: int, width: int) -> None:
    """Two steps of a GRU."""
    gates, start = (
        case.input(case.floats(2, batch, 3 * width)),
        case.input(case.floats(batch, width)),
    )
    weight = case.constant(case.floats(3 * width, width, scale=width**-0.5))
    results = [((2, batch, width), np.float32), ((batch, width), np.float32)]
    arguments = gates, start, start, weight, None, None, "gru", False
    states, _ = case.call_for_several("recurrent.default", *arguments, results=results)
    exact = [start.exact]
    for given in gates.exact:
        outer, own = np.split(given, 3, 1), np.split(exact[-1] @ weight.exact.T, 3, 1)
        reset, kept = (1 / (1 + np.exp(-outer[at] - own[at])) for at in (0, 1))
        new = np.tanh(outer[2] + reset * own[2])
        exact.append(new + kept * (exact[-1] - new))
    case.expect(states, lambda: np.stack(exact[1:]))


def random_numbers(case: Case, count: int) -> None:
    """Uniform and normal ones, against Philox in numpy."""
    state = case.input(case.integers(0, 2**31, 3))
    *key, runs = map(int, state.array)
    words: Any = np.array([(place, 0, runs, 0) for place in range(count)], np.uint64)
    a, b, c, d = words.T
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(a * 0xD2511F53, 2**32),
            divmod(c * 0xCD9E8D57, 2**32),
        )
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    first, second = (a >> 8) / 2**24, (b >> 8) / 2**24
    normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
    for is_normal, answer in (False, first), (True, normal):
        y = case.call("random.default", state, [count], is_normal, 24, 0, shape=[count])
        case.expect(y, answer.copy)


def linear_systems(case: Case, batch: int, rows: int) -> None:
    noise, diagonal = case.floats(batch, rows, rows), np.eye(rows, dtype=np.float32) * rows
    definite = case.input(noise @ noise.swapaxes(1, 2) + diagonal)
    shuffled, sides = case.input(noise + 2 * diagonal[::-1]), case.input(noise)
    results = [(noise.shape, np.float32), ((batch,), np.int32)]
    solved, _ = case.call_for_several("solve.default", shuffled, sides, results=results)
    factors, _ = case.call_for_several("cholesky.default", definite, results=results)
    case.expect(solved, lambda: np.linalg.solve(shuffled.exact, sides.exact))
    case.expect(factors, lambda: np.linalg.cholesky(definite.exact))


def regions(case: Case, channels: int) -> None:
    """A box whose samples fall on the pixels' centres, so that its bins are plain means."""
    x = case.input(case.floats(2, channels, 9, 11))
    box = case.input(np.array([[1, 2, 1, 11, 9]], np.float32))
    arguments = x, box, 1.0, 2, 3, -1, True
    y = case.call("torchvision.roi_align.default", *arguments, shape=(1, channels, 2, 3))
    case.expect(y, lambda: x.exact[1:, :, 1:, 2:].reshape(1, channels, 2, 4, 3, 3).mean((3, 5)))
