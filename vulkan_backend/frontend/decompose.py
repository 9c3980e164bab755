"""Bring a program down to the table's operators, keeping whole what the GPU runs whole.

`RULES` are our own, for operators that torch leaves whole or takes down to primitives.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from serialization.operator_table import OPERATORS, Trait
from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.pytree import tree_flatten, tree_map_only, tree_unflatten
from vulkan_backend.compat.retrace import Retracer
from vulkan_backend.frontend import antialiasing, deformable, random_numbers
from vulkan_backend.frontend.aliases import under_one_name
from vulkan_backend.frontend.checks import CHECK_RULES
from vulkan_backend.frontend.templates import Tracer, decompose_by_templates
from vulkan_backend.fx import nodes
from vulkan_backend.fx.support import refusal

Check = Callable[[Node], str | None]

_MANY_NODES = 150  # In a smaller program, too few calls are alike for templates to pay.

aten = torch.ops.aten

_MAX_COMPARED_EDGES = 256


def _traced_operator(name: str) -> Any:
    """The operator that a traced graph calls. The table names a view after its copying twin."""
    namespace, base, overload = name.split(".")
    base = base.removesuffix("_copy") if OPERATORS[name].family == "View" else base
    return getattr(getattr(getattr(torch.ops, namespace), base), overload)


_KEPT = [_traced_operator(name) for name, entry in OPERATORS.items() if Trait.WHOLE in entry.traits]


def kept_operators(module: GraphModule, refusal: Check = refusal) -> list[Any]:
    """An operator is kept only if every call to it here is one that the GPU takes."""
    calls = [node for node in nodes.all_calls(module) if nodes.overload(node) in _KEPT]
    refused = {nodes.overload(node) for node in calls if refusal(node)}
    return [op for op in _KEPT if op not in refused]


def decompose(
    program: ExportedProgram, refusal: Check = refusal, own: Mapping[Any, Any] | None = None
) -> ExportedProgram:
    """A functional program with the same weights. It may be `program` itself.

    `own` has decompositions that come before ours, by operator.
    """
    calls, own = nodes.all_calls(program.graph_module), own or {}
    if all(_is_final(node, refusal) and nodes.overload(node) not in own for node in calls):
        return program
    kept = [op for op in kept_operators(program.graph_module, refusal) if op not in own]
    program = _retrace(under_one_name(program), kept, dict(own))
    still_kept = [op for op in kept_operators(program.graph_module, refusal) if op not in own]
    extra = _rescues(program.graph_module)
    if extra or not set(kept) <= set(still_kept):
        program = _retrace(program, still_kept, extra | dict(own))
    return program


def call_tracer(module: GraphModule) -> AbstractContextManager[Tracer | None]:
    """Traces a function of this graph's tensors, down to the table's operators."""
    examples = (value for node in module.graph.nodes for value in nodes.leaves(nodes.example(node)))
    mode = programs.fake_mode_of(next(x for x in examples if isinstance(x, torch.Tensor)))
    return _retracer().tracing_calls((), _KEPT, {}, mode)


@cache
def _retracer() -> Retracer:
    return Retracer(RULES)


def _retrace(program: ExportedProgram, kept: list[Any], extra: dict[Any, Any]) -> ExportedProgram:
    called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
    named = {op: RULES_BY_NAME[str(op)] for op in called if str(op) in RULES_BY_NAME}
    examples = nodes.example(program.graph.find_nodes(op="placeholder"))
    fake = next((each for each in examples if isinstance(each, torch.Tensor)), None)
    if fake is not None and len(program.graph.nodes) >= _MANY_NODES:

        def is_final(node: Node) -> bool:
            op = nodes.overload(node)
            stays = op not in _retracer().rules and nodes.operator_name(node) in OPERATORS
            return op in kept or (stays and op not in extra)

        mode = programs.fake_mode_of(fake)
        with _retracer().tracing_calls(called, kept, named | extra, mode) as trace:
            if trace and (decomposed := decompose_by_templates(program, is_final, trace)):
                return decomposed
    return _retracer().retrace(program, called, kept, named | extra)


def _is_final(node: Node, refusal: Check) -> bool:
    """Whether tracing again, which is most of a small export's time, would change nothing."""
    if nodes.is_getitem(node):
        return True
    op = nodes.overload(node)
    return not refusal(node) and (op in _KEPT or op not in _retracer().rules)


def _rescues(module: GraphModule) -> dict[Any, Any]:
    """Decompositions outside Core ATen's set that move a call from the CPU to the GPU."""
    rules, found = schemas.all_decompositions(), {}
    for node in nodes.all_calls(module):
        op = nodes.overload(node)
        if op in rules and op not in found and nodes.operator_name(node) not in OPERATORS:
            found[op] = _lands_on_gpu(node, rules[op])
    return {op: rules[op] for op, helps in found.items() if helps}


def _lands_on_gpu(node: Node, rule: Any) -> bool:
    flat, spec = tree_flatten(tree_map_only(Node, nodes.example, (node.args, node.kwargs)))
    slots = [index for index, arg in enumerate(flat) if isinstance(arg, torch.Tensor)]

    def apply(*tensors: torch.Tensor) -> Any:
        given = dict(zip(slots, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, arg) for i, arg in enumerate(flat)], spec)
        return rule(*args, **kwargs)

    table = {op: core for op, core in _retracer().rules.items() if op not in _KEPT}
    try:
        trace = programs.trace_function(apply, [flat[index] for index in slots], table)
        calls = nodes.all_calls(trace)
    except Exception:  # A rule that cannot handle these arguments just leaves the call as it is.
        return False
    return bool(calls) and all(nodes.is_getitem(call) or not refusal(call) for call in calls)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    variance = aten.var.correction(x, dim, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dim, keepdim)


def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    # The GPU's sort is always stable.
    return aten.sort.default(x, dim, descending)


def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, indices = aten.sort.default(x, dim)
    # NaN sorts last, and any NaN is the median.
    numbers = (x == x).sum(dim, keepdim=True)
    place = torch.where(numbers == x.shape[dim], (numbers - 1) // 2, numbers)
    found = values.gather(dim, place), indices.gather(dim, place)
    return found if keepdim else tuple(part.squeeze(dim) for part in found)


def _median(x: Tensor) -> Any:
    return NotImplemented if 0 in x.shape else _median_along(x.reshape(-1), 0)[0]


def _shift_left(x: Tensor, bits: int) -> Any:
    return x * 2**bits if 0 <= bits < 31 else NotImplemented


def _shift_right(x: Tensor, bits: int) -> Any:
    fits = 0 <= bits < min(31, torch.iinfo(x.dtype).bits - 1)
    return torch.div(x, 2**bits, rounding_mode="floor") if fits else NotImplemented


def _addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    rows, columns = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
    return torch.addmm(x, rows, columns, beta=beta, alpha=alpha)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    # Not clamped from above, so that too short a source is an index error, as in eager.
    positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[positions].view(x.shape), x)


def _repeated_indices(repeats: Tensor, *, output_size: int | None = None) -> Any:
    """Without `output_size`, the length depends on data, and the host repeats them in numpy."""
    if output_size is None:
        return NotImplemented
    valid = (repeats >= 0).all() & (repeats.sum() == output_size)
    aten._assert_async.msg(valid, "repeats must not be negative, and must add up to output_size")
    ends = repeats.cumsum(0).clamp(0, output_size)
    steps = repeats.new_zeros(output_size + 1).scatter_add(0, ends, torch.ones_like(repeats))
    return steps.cumsum(0, dtype=repeats.dtype)[:output_size]


def _bucketize(x: Tensor, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    if not isinstance(edges.shape[0], int) or edges.shape[0] > _MAX_COMPARED_EDGES:
        return NotImplemented
    # Negated so that NaN lands in the last bucket.
    passed = ~(x[..., None] < edges if right else x[..., None] <= edges)
    return passed.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min >= max:  # The range would come from the data.
        return NotImplemented
    x = x.flatten()
    inside = (x >= min) & (x <= max)
    places = ((torch.where(inside, x, min) - min) * bins / (max - min)).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, inside.to(x.dtype))


def _grouped_product(
    x: Tensor, matrices: Tensor, offs: Any = None, *more: Any, **named: Any
) -> Any:
    """Rows up to offs[0] take the first matrix, and so on. Those past the last are undefined."""
    if offs is None or (x.dim(), matrices.dim()) != (2, 3):
        return NotImplemented
    if any(option is not None for option in (*more, *named.values())):
        return NotImplemented
    routes = (torch.arange(x.shape[0]).unsqueeze(1) >= offs[:-1]).sum(1)
    return torch.bmm(x.unsqueeze(1), matrices[routes]).squeeze(1)


def _empty_permuted(size: list[int], order: list[int], **options: Any) -> Any:
    stored = torch.empty([size[axis] for axis in order], **options)
    return stored.permute([order.index(axis) for axis in range(len(order))])


RULES_BY_NAME = {
    "transformers.grouped_mm_fallback.default": _grouped_product,
    "torchvision.deform_conv2d.default": deformable.deform_conv2d,
}
"""Rules for the operators that exist only once their library is imported."""

RULES: dict[Any, Any] = {
    aten.empty_permuted.default: _empty_permuted,
    aten._upsample_bilinear2d_aa.default: antialiasing.bilinear,
    aten._upsample_bicubic2d_aa.default: antialiasing.bicubic,
    **CHECK_RULES,
    **random_numbers.RULES,
    aten.repeat_interleave.Tensor: _repeated_indices,
    aten.histc.default: _histogram,
    aten._grouped_mm.default: _grouped_product,
    aten.var_mean.correction: _var_mean,
    aten.addbmm.default: _addbmm,
    aten.masked_scatter.default: _masked_scatter,
    aten.bucketize.Tensor: _bucketize,
    aten.median.dim: _median_along,
    aten.median.default: _median,
    aten.sort.stable: _sort,
    aten.exp2.default: lambda x: torch.pow(2.0, x),
    aten.round.decimals: lambda x, *, decimals: torch.round(x * 10.0**decimals) / 10.0**decimals,
    aten.isposinf.default: lambda x: x == math.inf,
    aten.isneginf.default: lambda x: x == -math.inf,
    aten.fmax.default: lambda x, y: torch.where((x >= y) | y.isnan(), x, y),
    aten.fmin.default: lambda x, y: torch.where((x <= y) | y.isnan(), x, y),
    aten.__lshift__.Scalar: _shift_left,
    aten.__rshift__.Scalar: _shift_right,
    aten.bitwise_left_shift.Tensor_Scalar: _shift_left,
    aten.bitwise_right_shift.Tensor_Scalar: _shift_right,
}
