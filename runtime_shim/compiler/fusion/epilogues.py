"""What each kind of launch can do to its result before it stores it.

Each function gives the launch that applies `chain` and writes to `result`, or None if its kernel
cannot. Both are already viewed in the shape of the launch's own result.
"""

import math
from collections.abc import Mapping
from typing import Any

from runtime_shim.compiler.encoder import MAX_AXES
from runtime_shim.compiler.kernels.gemm import Matmul
from runtime_shim.compiler.kernels.rows import Rows, lines_fit
from runtime_shim.compiler.launch import Chain, Earlier, Link, ShaderLaunch, tensors_of
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.tensor import Tensor, Weight

WITHOUT_CHAIN = ("add", "maximum", "clamp")
"""The functions that a matmul may take as its bias, its residual or its bounds."""

_OWN_VALUE = Earlier(-1)


def after_matmul(
    planner: Planner,
    matmul: Matmul,
    result: Tensor,
    chain: Chain,
    with_chains: bool,
    fields: Mapping[str, Any],
) -> Matmul | None:
    operands = {**matmul.operands, "result": result}
    if matmul.siblings or not result.dtype.is_float:
        return None
    if result.strides[-1] != 1 and result.shape[-1] > 1:
        return None
    changes = _as_argument(matmul, operands, chain[0]) if len(chain) == 1 else None
    if changes is None and chain:
        if not with_chains or not _can_apply(matmul.variant.shader, matmul.chain + chain):
            return None
        for tensor in tensors_of(chain):
            column = _as_column(tensor, result)
            name, view = ("column", column) if column else ("residual", tensor)
            if operands.setdefault(name, view) != view:
                return None
            # A long sum carries its partial result through this operand.
            if name == "residual" and not matmul.is_one_pass(planner.limits):
                return None
        changes = {"chain": matmul.chain + chain}
    # The kernel reads the residual at the result's own offsets.
    if "residual" in operands and not operands["residual"].strided_as(result.strides):
        return None
    return matmul.replace(operands=operands, **fields, **changes or {})


def _as_argument(matmul: Matmul, operands: dict[str, Tensor], link: Link) -> dict[str, Any] | None:
    """A bias, a residual and a clamp need no chain, and so no pipeline of their own."""
    others = [source for source in link.sources if source != _OWN_VALUE]
    is_plain = not matmul.chain and matmul.bounds == (-math.inf, math.inf)
    if not is_plain or link.integer or len(others) != len(link.sources) - 1:
        return None
    match link.op, others:
        case "add", [Tensor() as tensor]:
            if "bias" not in operands and (column := _as_column(tensor, operands["result"])):
                operands["bias"] = column.expand(operands["b"].shape[:-1])
                return {}
            if "residual" not in operands and tensor.strided_as(operands["result"].strides):
                operands["residual"] = tensor
                return {"adds_residual": True}
        case "maximum", [float() as low] if not math.isnan(low):
            return {"bounds": (low, math.inf)}
        case "clamp", [float() as low, float() as high] if (
            link.sources[0] == _OWN_VALUE and low <= high
        ):
            return {"bounds": (low, high)}
    return None


def _as_column(tensor: Tensor, result: Tensor) -> Tensor | None:
    """The tensor as a vector, if it varies only by column.

    With one row a residual does too, and is left a residual, so that the pipeline stays the same.
    """
    if not tensor.strided_as((0,) * (tensor.rank - 1) + tensor.strides[-1:]):
        return None
    if tensor.strided_as(result.strides) and not isinstance(tensor.storage, Weight):
        return None
    return tensor.view(tensor.shape[-1:], tensor.strides[-1:])


def after_rows(
    planner: Planner, rows: Rows, result: Tensor, chain: Chain, fields: Mapping[str, Any]
) -> Rows | None:
    chain = rows.chain + chain
    if chain and not (rows.kind.endswith("norm") and _can_apply("rows", chain)):
        return None
    tensors = tensors_of(chain)
    if len(tensors) > 2 or 2 * result.rank > MAX_AXES or not result.dtype.is_float:
        return None
    operands = {
        **rows.operands,
        "result": result,
        **dict(zip(("first", "second"), tensors, strict=False)),
    }
    if not lines_fit(planner, operands):
        return None
    return rows.replace(operands=operands, chain=chain, **fields)


def after_shader(
    planner: Planner, launch: ShaderLaunch, result: Tensor, fields: Mapping[str, Any]
) -> ShaderLaunch | None:
    """Any shader can store elsewhere, and in another float type, if the strides stay the same."""
    if not (result.strided_as(launch.operands["result"].strides) and planner.fits(result)):
        return None
    return launch.replace(operands={**launch.operands, "result": result}, **fields)


def _can_apply(name: str, chain: Chain) -> bool:
    shader = manifest()[name]
    return len(chain) <= shader.links and all(
        not link.integer and link.encoding.is_float and f"OP_{link.op.upper()}" in shader.cases
        for link in chain
    )
