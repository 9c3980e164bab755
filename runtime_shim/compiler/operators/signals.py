"""The Fourier transform, of real and imaginary parts that lie in two tensors."""

import math

from runtime_shim.compiler.kernels.elementwise import (
    compute,
    compute_into,
    copy_into,
    copy_of,
    pad_into,
    reshape,
)
from runtime_shim.compiler.kernels.splitting import shared_cuts, split
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import pinned
from runtime_shim.compiler.tensor import F32, I32, Tensor, iota
from serialization.errors import UnsupportedError

Pair = tuple[Tensor, Tensor]

_LARGEST_RADIX = 256  # A pass takes this many products for each element.
_LONGEST_CHIRP = 1 << 21


@operator("fft.default")
def fft(planner: Planner, real: Tensor, imaginary: Tensor, inverse: bool, power: float) -> Pair:
    """Along the last axis. The result is divided by the length to that power."""
    if real.shape != imaginary.shape:
        raise ValueError(f"parts of shapes {real.shape} and {imaginary.shape} do not match")
    if not real.count:
        return real, imaginary
    size = pinned(real.shape[-1])  # Its prime factors decide the passes.
    rows = [reshape(planner, part, (real.count // size, size)) for part in (real, imaginary)]
    transform = _in_passes if max(_radices(size)) <= _LARGEST_RADIX else _by_chirp
    parts = transform(planner, (rows[0], rows[1]), 1 if inverse else -1, size**-power)
    return reshape(planner, parts[0], real.shape), reshape(planner, parts[1], real.shape)


def _radices(size: int) -> list[int]:
    found = []
    for factor in 8, 4, *range(2, min(math.isqrt(size), _LARGEST_RADIX) + 1):
        while size % factor == 0:
            found.append(factor)
            size //= factor
    return found + [size] * (size > 1 or not found)


def _turns(planner: Planner, steps: Tensor, angle: float) -> Tensor:
    """[n, 2]: the cosine and the sine of each whole number of steps."""
    angles, table = compute(planner, "mul", F32, steps, angle), planner.empty((steps.count, 2), F32)
    for at, function in enumerate(("cos", "sin")):
        compute_into(planner, function, table.select(1, at), angles)
    return table


def _in_passes(planner: Planner, x: Pair, sign: int, scale: float) -> Pair:
    shape, size, done = x[0].shape, x[0].shape[1], 1
    steps = iota(size)
    turns = planner.once(lambda: _turns(planner, steps, sign * 2 * math.pi / size), steps, sign)
    real, imaginary = (part if part.is_contiguous else copy_of(planner, part, F32) for part in x)
    for radix in _radices(size):
        operands = {name: planner.empty(shape, F32) for name in ("result_real", "result_imaginary")}
        operands |= {"real": real, "imaginary": imaginary}
        for piece in split(planner, operands, shared_cuts(list(operands), 1)):
            count = piece["real"].count
            planner.launch(
                "fft",
                count,
                [],
                {**piece, "turns": turns},
                work=count * radix * 16,
                count=count,
                size=size,
                done=done,
                radix=radix,
                scale=scale if done * radix == size else 1.0,
            )
        real, imaginary, done = operands["result_real"], operands["result_imaginary"], done * radix
    return real, imaginary


def _by_chirp(planner: Planner, x: Pair, sign: int, scale: float) -> Pair:
    """Bluestein's way for a length with a large prime factor: a convolution, in a power of two."""
    size = x[0].shape[1]
    if size > _LONGEST_CHIRP:
        raise UnsupportedError(
            f"a length of {size:,} needs prime factors of at most {_LARGEST_RADIX}"
        )
    length = 1 << (2 * size - 2).bit_length()
    table = _turns(planner, _squares(planner, size, 2 * size), sign * math.pi / size)
    chirp = table.select(1, 0).unsqueeze(0), table.select(1, 1).unsqueeze(0)

    def padded(part: Tensor) -> Tensor:
        return pad_into(planner, planner.empty((part.shape[0], length), F32), part, [0, 0], 0)

    kernel = padded(chirp[0]), padded(compute(planner, "neg", F32, chirp[1]))
    for part in kernel:  # It is the same for negative distances, which wrap around.
        earlier = copy_of(planner, part.narrow(1, 1, size - 1).flip(1))
        copy_into(planner, part.narrow(1, length - size + 1, size - 1), earlier)
    turned = _times(planner, x, chirp)
    spectrum = _in_passes(planner, (padded(turned[0]), padded(turned[1])), -1, 1.0)
    product = _times(planner, spectrum, _in_passes(planner, kernel, -1, 1.0))
    real, imaginary = _in_passes(planner, product, 1, scale / length)
    return _times(planner, (real.narrow(1, 0, size), imaginary.narrow(1, 0, size)), chirp)


def _squares(planner: Planner, count: int, modulus: int) -> Tensor:
    """n * n % modulus for each n, a byte of n at a time, so that it stays within 32 bits."""
    n, total = iota(count), iota(count, 0, 0)
    for shift in 16, 8, 0:
        byte = compute(
            planner, "bitwise_and", I32, compute(planner, "floor_divide", I32, n, 1 << shift), 255
        )
        moved = compute(planner, "fma", I32, total, 256, compute(planner, "mul", I32, n, byte))
        total = compute(planner, "remainder", I32, moved, modulus)
    return total


def _times(planner: Planner, x: Pair, y: Pair) -> Pair:
    (a, b), (c, d) = x, y
    real = compute(planner, "fma", F32, a, c, compute(planner, "product", F32, b, d, -1))
    return real, compute(planner, "fma", F32, a, d, compute(planner, "mul", F32, b, c))
