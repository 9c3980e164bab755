"""Joins products of one input, such as a layer's query, key and value, in one launch."""

import math
from collections.abc import Hashable

from runtime_shim.compiler.fusion.launch_list import LaunchList
from runtime_shim.compiler.kernels.gemm import Product
from runtime_shim.compiler.kernels.gemm_launches import MAX_SIBLINGS, OWN_OPERANDS
from runtime_shim.compiler.kernels.variants import Winograd
from runtime_shim.compiler.launch import Share
from runtime_shim.player.weight import Weight


def join_siblings(launches: LaunchList) -> None:
    """No weight is repacked, so a plan that joins them shares its weights with one that cannot."""
    eldest: dict[Hashable, int] = {}
    for position, product in launches.of_kind(Product):
        first = eldest.setdefault(key := _family(product), position)
        if first == position:
            continue
        joined = _joined(launches, launches[first], product)
        if joined and launches.can_go_early(position, first):
            launches.replace(position, None)
            launches.replace(first, joined)
        else:
            eldest[key] = position


def _family(product: Product) -> Hashable:
    """Equal for products that one pipeline can make from one input."""
    operands = product.operands
    encodings = [
        name in operands and operands[name].storage.encoding for name in ("result", "b", "scales")
    ]
    settings = product.form, product.variant, product.bounds, product.checks_halves
    return operands["a"], product.group, bool(product.bits), *settings, *encodings


def _joined(launches: LaunchList, first: object, product: Product) -> Product | None:
    assert isinstance(first, Product)
    planner, members = launches.planner, (*(first.siblings or [first]), product)
    if len(members) > MAX_SIBLINGS or not all(_is_simple(launches, each) for each in members):
        return None
    operands = dict(first.operands)
    for name in OWN_OPERANDS:
        if name in product.operands:
            operands[f"{name}{len(members) - 1}"] = product.operands[name]
    # Under a memory budget, all of a dispatch's weights are resident at once.
    weights = sum(t.storage.nbytes for t in operands.values() if isinstance(t.storage, Weight))
    work = sum(2 * m.operands["result"].count * m.operands["b"].shape[-1] for m in members)
    if weights > 2 * planner.piece_bytes or work > planner.limits.max_work:
        return None
    joined = first.replace(
        operands=operands,
        siblings=members,
        calls=first.calls + product.calls,
        shares=tuple(Share(each.calls, each.operands["result"].count) for each in members),
    )
    return joined if launches.fits_bindings(joined, joined.checks_halves) else None


def _is_simple(launches: LaunchList, product: Product) -> bool:
    """Whether it is one dispatch, with no batch and a dense result."""
    operands, form, planner = product.operands, product.form, launches.planner
    bias = operands.get("bias")
    return (
        isinstance(operands["b"].storage, Weight)
        and "residual" not in operands
        and not (product.chain or form.depthwise or product.varies or product.variant.parts > 1)
        and not isinstance(product.variant, Winograd)
        and math.prod(operands["result"].shape[: form.batch_rank]) == 1
        and operands["result"].is_contiguous
        and (bias is None or bias.strides[-1] == 1)
        and product.is_one_pass(planner.limits)
        and all(map(planner.fits, operands.values()))
    )
