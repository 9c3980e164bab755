"""torch's distributions in terms of `rand` and `randn`, which the GPU draws.

A call with a `generator` of its own stays on the CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_MAX_CHOICES = 1 << 12  # Of 2**24 fractions, each choice then gets its share to within 1 in 4,096.


def _narrowed(op: Any) -> Callable[..., Any]:
    """The GPU has no float64, so such numbers have the digits of a float32."""

    def rule(size: list[int], *, dtype: Any = None, **_: Any) -> Any:
        return op(size, dtype=torch.float32).double() if dtype == torch.float64 else NotImplemented

    return rule


def _like(op: Any) -> Callable[..., Any]:
    def rule(x: Tensor, *, dtype: Any = None, **_: Any) -> Any:
        dtype = dtype or x.dtype
        return op(x.shape, dtype=dtype) if dtype.is_floating_point else NotImplemented

    return rule


def _unless_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*args: Any, generator: Any = None, **named: Any) -> Any:
        return function(*args, **named) if generator is None else NotImplemented

    return rule


def _normal(mean: Any = 0.0, std: Any = 1.0) -> Any:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if isinstance(std, Tensor):
        aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    return torch.randn_like(torch.broadcast_tensors(*tensors)[0]) * std + mean


def _normal_of_size(mean: float, std: float, size: list[int], dtype: Any = None, **_: Any) -> Any:
    return torch.randn(size, dtype=dtype) * std + mean


def _bernoulli(x: Tensor, p: Any = None) -> Any:
    if isinstance(chance := x if p is None else p, Tensor):
        valid = ((chance >= 0) & (chance <= 1)).all()
        aten._assert_async.msg(valid, "bernoulli expects probabilities from 0 to 1")
    return (torch.rand(x.shape, dtype=torch.float32) < chance).to(x.dtype)


def _exponential(x: Tensor, lambd: float = 1.0) -> Any:
    """Never zero, because its logarithm is the Gumbel noise of a sampler."""
    fraction = torch.rand(x.shape, dtype=torch.float32).clamp(min=2.0**-25)
    return (torch.log1p(-fraction) / -lambd).to(x.dtype)


def _integers(low: int, high: int, size: list[int], dtype: Any = None, **_: Any) -> Any:
    if not isinstance(choices := high - low, int) or not 0 < choices <= _MAX_CHOICES:
        return NotImplemented
    picks = (torch.rand(size, dtype=torch.float32) * choices).long().clamp(max=choices - 1)
    return (picks + low).to(dtype or torch.int64)


_WITH_GENERATOR: dict[Any, Any] = {
    aten.uniform.default: lambda x, low=0.0, high=1.0: torch.rand_like(x) * (high - low) + low,
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0: torch.randn_like(x) * std + mean,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_float: _normal_of_size,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.exponential.default: _exponential,
}
RULES: dict[Any, Any] = {
    aten.rand.default: _narrowed(aten.rand.default),
    aten.randn.default: _narrowed(aten.randn.default),
    aten.rand_like.default: _like(aten.rand.default),
    aten.randn_like.default: _like(aten.randn.default),
    aten.randint.low: _integers,
    aten.randint.default: lambda high, size, **options: _integers(0, high, size, **options),
} | {op: _unless_generator(function) for op, function in _WITH_GENERATOR.items()}
