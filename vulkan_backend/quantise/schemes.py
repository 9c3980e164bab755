"""Quantisation schemes: the values that a group of weights may take, and the search for them.

In every scheme a weight is `scale * (code - zero)`, with codes from 0 to `top`. Groups are the
columns of [group, groups] tensors here, so that their sums and extremes are fast elementwise work.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from serialization.vk.blocks import DROPPED_BITS, LEAST_SCALE, MOST_SCALE, ZERO_STEPS, BlockFormat

# Candidates by the bits in a code: the steps by which a group may overhang its range, and those by
# which it lies off centre. For wide codes, a header's scales and zeros are several steps apart.
_QUICK = {
    3: ((0.3, 0.9), (-0.2, 0.2)),
    4: ((0.0, 0.7), (-0.25, 0.25)),
    5: ((-0.9, 0.4), (-0.25, 0.25)),
    6: ((-4.5, -2.0, 0.5), (0.0,)),
    8: ((-18.0, -9.0, 0.0), (0.0,)),
}
_THOROUGH = {
    3: ((-0.3, 0.1, 0.5, 0.9, 1.4), (-0.3, 0.0, 0.3)),
    4: ((-0.6, 0.0, 0.6, 1.2, 1.8), (-0.3, 0.0, 0.3)),
    5: ((-2.0, -0.8, 0.4, 1.6), (-0.5, 0.0, 0.5)),
    6: ((-4.5, -2.0, 0.5, 3.0), (-0.5, 0.5)),
    8: ((-18.0, -9.0, 0.0), (-2.0, 2.0)),
}


class Rounded(NamedTuple):
    """Some quantised rows: uint8 [rows, depth], and float32 [rows, groups] twice."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor

    def values(self) -> Tensor:
        codes = self.codes.unflatten(1, (self.scales.shape[1], -1))
        return ((codes - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Scheme(ABC):
    bits: int
    group: int

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def largest(self) -> float:
        """The largest weight that it is sure to hold."""
        return float(torch.finfo(torch.float32).max)

    @abstractmethod
    def row_bytes(self, depth: int) -> int: ...

    @abstractmethod
    def fit(self, groups: Tensor, shares: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each group's scale and zero. `shares` weighs its errors, and buys a longer search."""

    @abstractmethod
    def store(self, rounded: Rounded) -> Tensor:
        """The rows as uint8 [rows, row_bytes]."""

    @abstractmethod
    def values(self, stored: Tensor, depth: int) -> Tensor:
        """The float32 weights that stored rows stand for."""

    def codes(self, weights: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """The nearest codes, as floats."""
        return torch.addcdiv(zeros, weights, _not_zero(scales)).round_().clamp_(0, self.top)

    def fit_rows(self, rows: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Scales and zeros as [rows, groups]. `importance` has a value for each column."""
        shares = None
        if importance is not None:
            shares = importance.view(-1, self.group).t()
            shares = (shares / shares.sum(0)).repeat(1, len(rows))
        scales, zeros = self.fit(rows.reshape(-1, self.group).t().contiguous(), shares)
        return scales.view(len(rows), -1), zeros.view(len(rows), -1)

    def round(self, rows: Tensor) -> Rounded:
        """Each float32 weight goes to its nearest code."""
        scales, zeros = self.fit_rows(rows)
        groups = rows.unflatten(1, (-1, self.group))
        codes = self.codes(groups, scales[..., None], zeros[..., None])
        return Rounded(codes.to(torch.uint8).flatten(1), scales, zeros)


class BlockScheme(Scheme):
    """A block format, whose header has a short scale and a zero."""

    @property
    def format(self) -> BlockFormat:
        return BlockFormat(self.bits, self.group)

    @property
    def largest(self) -> float:
        return MOST_SCALE * (self.top - 1) / 2

    def row_bytes(self, depth: int) -> int:
        return self.format.row_bytes(depth)

    def fit(self, groups: Tensor, shares: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _best(self._candidates(groups, shares))

    def _candidates(self, groups: Tensor, shares: Tensor | None) -> Iterator[Tensor]:
        low, high = groups.amin(0).clamp_(max=0), groups.amax(0).clamp_(min=0)
        overhangs, offsets = (_QUICK if shares is None else _THOROUGH)[self.bits]
        step = 2**self.bits / ZERO_STEPS
        for overhang in overhangs:
            scale = _short((high - low) / (self.top + overhang))
            steps, centred = groups / scale, (self.top - (high + low) / scale) / 2
            for offset in offsets:
                first_zero = ((centred + offset) / step).round_() * step
                # With these codes, the best zero is the mean of what each code leaves over.
                left = (steps + first_zero).round_().clamp_(0, self.top).sub_(steps)
                zero = (_mean(left, shares) / step).round_().clamp_(0, ZERO_STEPS - 1) * step
                error = _mean(left.sub_(zero).square_(), shares).sqrt_() * scale
                yield torch.stack([error, scale, zero])

    def store(self, rounded: Rounded) -> Tensor:
        return torch.from_numpy(self.format.pack(*(part.numpy() for part in rounded)))

    def values(self, stored: Tensor, depth: int) -> Tensor:
        return torch.from_numpy(self.format.unpack(stored.numpy(), depth))


class ScaledScheme(Scheme):
    """Signed codes of 4 or 8 bits with float32 scales, which ExecuTorch's C++ runtime knows.

    A stored row is its codes and then its scales, which the file holds as two tensors.
    """

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def row_bytes(self, depth: int) -> int:
        return depth * self.bits // 8 + depth // self.group * 4

    def fit(self, groups: Tensor, shares: Tensor | None = None) -> tuple[Tensor, Tensor]:
        low, high = groups.amin(0), groups.amax(0)
        extreme = torch.where(-low > high, low, high)
        if self.bits == 8:
            return extreme.abs() / 127, torch.full_like(extreme, self.middle)
        return _best(self._candidates(groups, extreme, shares))

    def _candidates(
        self, groups: Tensor, extreme: Tensor, shares: Tensor | None
    ) -> Iterator[Tensor]:
        """Four bits hold -8 to 7. The scale takes a sign, so that the extreme value is near -8."""
        units, zero = groups / _not_zero(extreme), torch.full_like(extreme, self.middle)
        for reach in (8, 7.4, 8.6) if shares is None else (8, 7, 7.35, 7.7, 8.3, 8.6, 9):
            codes = (units * -reach).round_().clamp_(-8, 7)
            scale = _mean(codes * units, shares) / _not_zero(_mean(codes.square(), shares))
            error = _mean(codes.mul_(scale).sub_(units).square_(), shares)
            yield torch.stack([error, scale * extreme, zero])

    def store(self, rounded: Rounded) -> Tensor:
        codes = pack_nibbles(rounded.codes) if self.bits == 4 else rounded.codes ^ 128
        return torch.cat(
            [codes, rounded.scales.flatten().view(torch.uint8).view(len(codes), -1)], 1
        )

    def parts(self, stored: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The codes, as int8 or as packed nibbles, and the scales as [rows, groups]."""
        codes, scales = stored.tensor_split([depth * self.bits // 8], 1)
        scales = scales.flatten().clone().view(torch.float32).view(len(stored), -1)
        return codes.view(torch.int8) if self.bits == 8 else codes, scales

    def values(self, stored: Tensor, depth: int) -> Tensor:
        codes, scales = self.parts(stored, depth)
        return expand(codes, scales.t())


def is_rounding_of(values: Tensor, rows: Tensor, bits: int, calibrated: bool) -> bool:
    """Whether the values are as near to the rows as codes of this width should leave them.

    Rounding moves a weight by 0.29 steps in the mean square, and error feedback adds to that. No
    scheme's step is much more than its row's peak over half its codes.
    """
    rows = rows.detach().float()
    steps = rows.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1) + LEAST_SCALE
    return bool(((values - rows) / steps).square().mean().sqrt() <= (2 if calibrated else 0.6))


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4


def nibbles(packed: Tensor) -> Tensor:
    """Unpack 4-bit codes into a byte each, which still holds the code plus 8."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def expand(codes: Tensor, scales: Tensor) -> Tensor:
    """The matrix that the elements of a `Quantised` stand for."""
    if codes.dtype == torch.uint8:
        codes = nibbles(codes).to(torch.int8) - 8
    by_row = scales.reshape(-1, len(codes)).t().unsqueeze(-1)
    return (codes.unflatten(1, (by_row.shape[1], -1)) * by_row).flatten(1)


def _best(candidates: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """Each candidate is the groups' errors, scales and zeros."""
    best = next(candidates)
    for candidate in candidates:
        best = torch.where(candidate[0] < best[0], candidate, best)
    return best[1], best[2]


def _mean(values: Tensor, shares: Tensor | None) -> Tensor:
    return values.mean(0) if shares is None else (values * shares).sum(0)


def _not_zero(values: Tensor) -> Tensor:
    return torch.where(values == 0, 1, values)


def _short(scales: Tensor) -> Tensor:
    """The nearest scales that a header holds."""
    bits = scales.clamp(LEAST_SCALE, MOST_SCALE).view(torch.int32)
    return (bits + (1 << DROPPED_BITS - 1) & -(1 << DROPPED_BITS)).view(torch.float32)
