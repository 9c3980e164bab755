"""Antialiased resizing, one axis at a time. The filter widens as the image shrinks.

As in torch, an output pixel reads only a window of the input, so a NaN spoils only its neighbours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Filter = Callable[[Tensor], Tensor]


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5, as in Pillow."""
    near, far = (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4)
    return torch.where(x < 1, near, torch.where(x < 2, far, 0))


class _Windows:
    """For each of `new` outputs, the window of the `old` inputs that it reads, as a column."""

    def __init__(
        self, filter_: Filter, radius: int, old: Any, new: Any, corners: bool, factor: float | None
    ) -> None:
        before, after = (torch.full((), n - corners, dtype=torch.float32) for n in (old, new))
        step = torch.where(after > 0, before / after, 0)
        if factor:
            step = torch.full((), 1 / factor, dtype=torch.float32)
        step = torch.where(before == after, 1, step)
        self._filter, self._scale = filter_, step.clamp(min=1)
        self._centres = (step * (torch.arange(new) + 0.5))[:, None]
        # torch leaves an axis alone if its size does not change.
        reach = torch.where(before == after, 0.5, radius * self._scale)
        self.starts = (self._centres - reach + 0.5).long().clamp(min=0)
        self._ends = torch.minimum((self._centres + reach + 0.5).long(), before.long() + corners)

    def weights(self, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weights of the inputs at `places`, and whether each is inside its window."""
        inside = (places >= self.starts) & (places < self._ends)
        distances = ((places + 0.5 - self._centres) / self._scale).abs()
        weights = torch.where(inside, self._filter(distances), 0)
        total = weights.sum(1, keepdim=True)
        return (weights / torch.where(total == 0, 1, total)).to(dtype), inside


def _by_gathering(x: Tensor, windows: _Windows, width: Any) -> Tensor:
    places = windows.starts + torch.arange(width)
    weights, inside = windows.weights(places, x.dtype)
    taps = x[..., torch.where(inside, places, 0)]
    return torch.where(inside, taps * weights, 0).sum(-1)


def _by_products(x: Tensor, windows: _Windows) -> Tensor:
    """A product would multiply every NaN by the zeros outside the windows, so NaNs and infinities
    are left out of it, and counted for each window by two more products."""
    weights, inside = windows.weights(torch.arange(x.shape[-1]), x.dtype)
    finite = x.isfinite()
    count = linear((~finite).float(), inside.float())
    signs = linear(torch.where(x.isinf(), x, 0).sign().float(), weights.sign().float())
    spoiled = torch.where(signs.abs() == count, signs * torch.inf, torch.nan).to(x.dtype)
    return torch.where(count == 0, linear(torch.where(finite, x, 0), weights), spoiled)


def _resize(
    filter_: Filter,
    radius: int,
    x: Tensor,
    size: Any,
    corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    for new, factor in (size[1], scales_w), (size[0], scales_h):
        old, factor = x.shape[-1], None if corners else factor
        windows = _Windows(filter_, radius, old, new, corners, factor)
        if factor:
            x = _by_gathering(x, windows, int(2 * radius * max(1 / factor, 1)) + 2)
        elif isinstance(old, int) or isinstance(new, int):
            widened = 2 * radius * old // torch.sym_max(new - corners, 1)
            x = _by_gathering(x, windows, torch.sym_max(widened, 2 * radius) + 2)
        else:
            # With both sizes dynamic, the bound on a window's width is the whole axis.
            x = _by_products(x, windows)
        x = x.transpose(-1, -2)
    return x.contiguous()


bilinear = partial(_resize, _triangle, 1)
bicubic = partial(_resize, _cubic, 2)
