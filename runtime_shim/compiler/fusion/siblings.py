"""Joins matmuls of one input, such as a layer's query, key and value, in one launch."""

import math
from collections.abc import Hashable

from runtime_shim.compiler.fusion.launch_list import LaunchList
from runtime_shim.compiler.kernels.gemm import Matmul
from runtime_shim.compiler.kernels.gemm_launches import MAX_SIBLINGS, OWN_OPERANDS
from runtime_shim.compiler.kernels.variants import Winograd
from runtime_shim.compiler.launch import Share
from runtime_shim.compiler.tensor import Weight


def join_siblings(launches: LaunchList) -> None:
    """No weight is repacked, so a plan that joins them shares its weights with one that cannot."""
    eldest: dict[Hashable, int] = {}
    for position, matmul in launches.of_kind(Matmul):
        first = eldest.setdefault(key := _family(matmul), position)
        if first == position:
            continue
        joined = _joined(launches, launches[first], matmul)
        if joined and launches.can_go_early(position, first):
            launches.replace(position, None)
            launches.replace(first, joined)
        else:
            eldest[key] = position


def _family(matmul: Matmul) -> Hashable:
    """Equal for matmuls that one pipeline can make from one input."""
    operands = matmul.operands
    encodings = [
        name in operands and operands[name].storage.encoding for name in ("result", "b", "scales")
    ]
    settings = matmul.form, matmul.variant, matmul.bounds, matmul.checks_halves
    return operands["a"], matmul.group, bool(matmul.bits), *settings, *encodings


def _joined(launches: LaunchList, first: object, matmul: Matmul) -> Matmul | None:
    assert isinstance(first, Matmul)
    planner, members = launches.planner, (*(first.siblings or [first]), matmul)
    if len(members) > MAX_SIBLINGS or not all(_is_simple(launches, each) for each in members):
        return None
    operands = dict(first.operands)
    for name in OWN_OPERANDS:
        if name in matmul.operands:
            operands[f"{name}{len(members) - 1}"] = matmul.operands[name]
    # Under a memory budget, all of a dispatch's weights are resident at once.
    weights = sum(t.storage.nbytes for t in operands.values() if isinstance(t.storage, Weight))
    work = sum(2 * m.operands["result"].count * m.operands["b"].shape[-1] for m in members)
    if weights > 2 * planner.piece_bytes or work > planner.limits.max_work * first.variant.speedup:
        return None
    joined = first.replace(
        operands=operands,
        siblings=members,
        calls=first.calls + matmul.calls,
        shares=tuple(Share(each.calls, each.operands["result"].count) for each in members),
    )
    return joined if launches.fits_bindings(joined, joined.checks_halves) else None


def _is_simple(launches: LaunchList, matmul: Matmul) -> bool:
    """Whether it is one dispatch, with no batch and a dense result."""
    operands, form, planner = matmul.operands, matmul.form, launches.planner
    bias = operands.get("bias")
    return (
        isinstance(operands["b"].storage, Weight)
        and "residual" not in operands
        and not (matmul.chain or form.depthwise or matmul.varies or matmul.variant.split_k > 1)
        and not isinstance(matmul.variant, Winograd)
        and math.prod(operands["result"].shape[: form.batch_rank]) == 1
        and operands["result"].is_contiguous
        and (bias is None or bias.strides[-1] == 1)
        and matmul.is_one_pass(planner.limits)
        and all(map(planner.fits, operands.values()))
    )
