"""`torch.linalg`'s inverses, solvers and Cholesky factors, as two operators on batches of matrices.

Where torch raises for a matrix, the file has a check.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vulkan_backend.compat import own_operators, sizes

aten = torch.ops.aten

Results = tuple[Tensor, Tensor]
"""The matrices, and LAPACK's `info` for each, which is 0 unless a pivot failed."""


def _on_batch(op: Any, *matrices: Tensor) -> Results:
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in matrices))
    flat = [
        each.expand(*batch, -1, -1).reshape(math.prod(batch), *each.shape[-2:]) for each in matrices
    ]
    result, info = op(*flat)
    return result.reshape(*batch, *result.shape[1:]), info.reshape(batch)


def _checked(results: Results, check_errors: bool, message: str) -> Results:
    if check_errors:
        aten._assert_async.msg((results[1] == 0).all(), message)
    return results


def _solved(a: Tensor, b: Tensor, left: bool = True) -> Results:
    if left:
        return _on_batch(own_operators.SOLVE, a, b)
    result, info = _on_batch(own_operators.SOLVE, a.mT, b.mT)
    return result.mT, info


def _inverse(a: Tensor, *, check_errors: bool = False) -> Results:
    results = _solved(a, torch.eye(a.shape[-1], dtype=a.dtype))
    return _checked(results, check_errors, "linalg.inv: the matrix is singular")


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Results:
    # As in torch, `b` is a batch of vectors if it has the shape of one column of `a`.
    are_vectors = b.dim() == 1 or (
        b.dim() == a.dim() - 1 and all(x == y for x, y in zip(a.shape, b.shape, strict=False))
    )
    result, info = _solved(a, b.unsqueeze(-1) if are_vectors else b, left)
    # torch has one `info` for each matrix of `a`, however many sides share it.
    while info.dim() > a.dim() - 2:
        info = info[0]
    for axis, size in enumerate(a.shape[:-2]):
        info = info.narrow(axis, 0, size) if sizes.is_static(size) else info
    results = result.squeeze(-1) if are_vectors else result, info
    return _checked(results, check_errors, "linalg.solve: the matrix is singular")


def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Results:
    factor, info = _on_batch(own_operators.CHOLESKY, a.mT if upper else a)
    results = factor.mT if upper else factor, info
    return _checked(results, check_errors, "linalg.cholesky: the matrix is not positive-definite")


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = a.triu(int(unitriangular)) if upper else a.tril(-int(unitriangular))
    return _solved(a + torch.eye(a.shape[-1], dtype=a.dtype) if unitriangular else a, b, left)[0]


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = (factor.mT if upper else factor).tril()
    return _solved(lower.mT, _solved(lower, b)[0])[0]


def _raising(function: Callable[..., Results]) -> Callable[..., Tensor]:
    return lambda *args, **named: function(*args, **named, check_errors=True)[0]


def _for_reals(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Tensor, *args: Any, **named: Any) -> Any:
        return NotImplemented if x.is_complex() else function(x, *args, **named)

    return rule


_FUNCTIONS: dict[Any, Any] = {
    aten.linalg_inv_ex.default: _inverse,
    aten.linalg_inv.default: _raising(_inverse),
    aten.inverse.default: _raising(_inverse),
    aten.linalg_solve_ex.default: _solve,
    aten.linalg_solve.default: _raising(_solve),
    aten.linalg_cholesky_ex.default: _cholesky,
    aten.linalg_cholesky.default: _raising(_cholesky),
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.cholesky_solve.default: _cholesky_solve,
}
RULES = {op: _for_reals(function) for op, function in _FUNCTIONS.items()}
