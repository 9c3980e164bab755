"""The product of each of several vectors with the matrix that its route names."""

from runtime_shim.compiler.kernels.elementwise import reshape
from runtime_shim.compiler.kernels.gather import checked
from runtime_shim.compiler.kernels.gemm import routed_gemm
from runtime_shim.compiler.kernels.matrix import Matrix, matrix_of
from runtime_shim.compiler.operators.quantised import (
    block_matrix,
    packed_codes,
    packed_scales,
    padded_for,
    scaled_matrix,
)
from runtime_shim.compiler.operators.registry import operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import Tensor


@operator("routed_linear.default")
def routed_linear(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    routes: Tensor,
    experts: int,
    scales: Tensor | None,
    group_size: int,
) -> Tensor:
    """`x` is [n, 1, k] or [n, k, 1], and the result has the same form.

    `weight` is the experts' matrices one below the other, as floats or as quantised codes.
    """
    if scales is None:
        matrix = matrix_of(planner, weight.unflatten(0, experts, weight.shape[0] // experts))
    else:
        data, factors = (
            packed_codes(weight, stacked=experts),
            packed_scales(planner, scales, experts),
        )
        matrix = scaled_matrix(data, factors, group_size, x.shape[1] * x.shape[2])
    return _routed(planner, x, matrix, routes)


@operator("routed_linear_blocks.default")
def routed_linear_blocks(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    routes: Tensor,
    experts: int,
    bits: int,
    group_size: int,
) -> Tensor:
    matrix = block_matrix(weight, bits, group_size, x.shape[1] * x.shape[2], experts)
    return _routed(planner, x, matrix, routes)


def _routed(planner: Planner, x: Tensor, matrix: Matrix, routes: Tensor) -> Tensor:
    is_row = planner.call.bounds[1] == 1 == x.shape[1]
    vectors = reshape(planner, x, (x.shape[0], x.shape[1] * x.shape[2]))
    if routes.shape != x.shape[:1]:
        raise ValueError(f"{x.shape[0]} vectors have routes of shape {routes.shape}")
    if matrix.scales:
        vectors = padded_for(planner, vectors, matrix.data)
    experts, columns, _ = matrix.data.shape
    result = planner.empty((x.shape[0], columns), planner.dtype)
    routed_gemm(planner, result, vectors, matrix, checked(planner, routes, experts, from_end=True))
    return result.unsqueeze(1 if is_row else 2)
