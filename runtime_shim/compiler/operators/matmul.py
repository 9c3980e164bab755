"""Linear layers and matrix products."""

from runtime_shim.compiler.kernels.elementwise import compute, compute_into, copy_into
from runtime_shim.compiler.kernels.gemm import gemm
from runtime_shim.compiler.kernels.gemm_launches import Form
from runtime_shim.compiler.kernels.matrix import matrix_of
from runtime_shim.compiler.kernels.reduce import reduce
from runtime_shim.compiler.operators.registry import aten
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import chunks
from runtime_shim.compiler.tensor import F32, Tensor
from serialization.plan.packing import Encoding

_INTEGER_BLOCK = 1 << 22


def _product(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: Encoding,
) -> Tensor:
    """[batch..., rows..., k] by [batch..., columns, k]."""
    if x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"{x.shape[-1]} input features meet a weight with {weight.shape[-1]}")
    result = planner.empty((*x.shape[:-1], weight.shape[-2]), dtype)
    if dtype.is_float and (bias is None or bias.rank < 2):
        form = Form(batch_rank=weight.rank - 2)
        return gemm(planner, result, x, matrix_of(planner, weight), bias, form)
    if dtype.is_float:
        gemm(planner, result, x, matrix_of(planner, weight), form=Form(weight.rank - 2))
    else:
        _integer_product(planner, result, x, weight)
    return compute(planner, "add", dtype, result, bias) if bias else result


def _integer_product(planner: Planner, result: Tensor, x: Tensor, weight: Tensor) -> None:
    """Multiply and sum in blocks of k, since integers may not pass through the float kernel."""
    copy_into(planner, result, 0)
    rows, columns = x.unsqueeze(-2), weight.unsqueeze(-3) if x.rank > 1 else weight
    for start, length in chunks(x.shape[-1], -(-_INTEGER_BLOCK // (result.count or 1))):
        parts = (t.narrow(-1, start, length) for t in (rows, columns))
        products = compute(planner, "mul", result.dtype, *parts)
        total = reduce(planner, products, [products.rank - 1], "sum", result.dtype)
        compute_into(planner, "add", result, result, total.select(-1, 0))


@aten("linear")
def linear(
    planner: Planner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    if weight.rank == 1:
        y = _product(planner, x, weight.unsqueeze(0), None, planner.dtype).select(-1, 0)
        return compute(planner, "add", y.dtype, y, bias) if bias else y
    return _product(planner, x, weight, bias, planner.dtype)


@aten("mm", "bmm")
def mm(planner: Planner, x: Tensor, other: Tensor) -> Tensor:
    return _product(planner, x, other.move(-1, -2), None, planner.dtype)


@aten("addmm")
def addmm(
    planner: Planner,
    bias: Tensor,
    x: Tensor,
    other: Tensor,
    beta: float,
    alpha: float,
) -> Tensor:
    weight = other.move(-1, -2)
    if alpha == 1 and beta in (0, 1):
        return _product(planner, x, weight, bias if beta else None, planner.dtype)
    wide = F32 if planner.dtype.is_float else planner.dtype
    product = _product(planner, x, weight, None, wide)
    shift = compute(planner, "mul", wide, bias, beta) if beta else 0  # beta=0 ignores NaNs too.
    return compute(planner, "fma", planner.dtype, product, alpha, shift)
