"""The product of each of several vectors with the matrix that its route names."""

from runtime_shim.kernels.elementwise import copy_into, reshape
from runtime_shim.kernels.gather import checked
from runtime_shim.kernels.gemm import routed_gemm
from runtime_shim.kernels.matrix import Matrix, in_memory_as_float32, matrix_of, widened
from runtime_shim.operators.quantised import packed_codes, padded_for
from runtime_shim.operators.registry import operator
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import F32, Tensor
from runtime_shim.weights.packing import PANEL
from serialization.rounding import round_up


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
    is_row = planner.call.bounds[1] == 1 == x.shape[1]
    vectors = reshape(planner, x, (x.shape[0], x.shape[1] * x.shape[2]))
    if routes.shape != x.shape[:1]:
        raise ValueError(f"{x.shape[0]} vectors have routes of shape {routes.shape}")
    if scales is None:
        matrix = matrix_of(planner, weight.unflatten(0, experts, weight.shape[0] // experts))
    else:
        matrix = _quantised(planner, packed_codes(weight, stacked=experts), scales, group_size)
        vectors = padded_for(planner, vectors, matrix.data)
    result = planner.empty((x.shape[0], matrix.data.shape[1]), planner.dtype)
    routed_gemm(planner, result, vectors, matrix, checked(planner, routes, experts, from_end=True))
    return result.unsqueeze(1 if is_row else 2)


def _quantised(planner: Planner, data: Tensor, scales: Tensor, group: int) -> Matrix:
    experts, columns, depth = data.shape
    scales = widened(scales.unsqueeze(0) if scales.rank == 1 else scales)
    scales = scales.unflatten(1, experts, columns)
    if columns % PANEL or not (scales.is_contiguous and in_memory_as_float32(scales)):
        whole = planner.empty((scales.shape[0], experts, round_up(columns, PANEL)), F32)
        scales = copy_into(planner, whole.narrow(2, 0, columns), scales)
    group = depth if scales.shape[0] == 1 else group
    if group <= 0 or scales.shape[0] * group < depth:
        raise ValueError(f"{scales.shape[0]} groups of {group} do not cover {depth} features")
    return Matrix(data, scales, group)
