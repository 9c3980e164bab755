"""`vkpte.solve` and `vkpte.cholesky` in numpy, for float64 and for large matrices.

Each gives LAPACK's `info` for every matrix: 0, or the number of the first pivot that fails, from 1.
"""

from collections.abc import Callable

import numpy as np


def solve(matrices: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _for_each(np.linalg.solve, _first_zero_pivot, matrices, sides)


def cholesky(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    factors, info = _for_each(np.linalg.cholesky, _first_indefinite_minor, matrices)
    for at in np.flatnonzero(np.isnan(factors).any((1, 2))):  # numpy lets a NaN pass.
        info[at] = _first_indefinite_minor(matrices[at].copy())
    return factors, info


def _for_each(
    function: Callable[..., np.ndarray], failure: Callable[[np.ndarray], int], *batches: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    info = np.zeros(len(batches[0]), np.int32)
    try:
        return function(*batches), info
    except np.linalg.LinAlgError:
        results = np.full_like(batches[-1], np.nan)
    for at, operands in enumerate(zip(*batches, strict=True)):
        try:
            results[at] = function(*operands)
        except np.linalg.LinAlgError:
            info[at] = failure(operands[0].copy())
    return results, info


def _first_zero_pivot(left: np.ndarray) -> int:
    for step in range(1, count := len(left)):
        chosen = np.abs(left[:, 0]).argmax()
        left[[0, chosen]] = left[[chosen, 0]]
        if left[0, 0] == 0:
            return step
        left = left[1:, 1:] - np.outer(left[1:, 0] / left[0, 0], left[0, 1:])
    return count


def _first_indefinite_minor(left: np.ndarray) -> int:
    for step in range(1, count := len(left)):
        if not left[0, 0] > 0:
            return step
        left = left[1:, 1:] - np.outer(left[1:, 0] / left[0, 0], left[1:, 0])
    return count
