"""Whether the GPU supports a call. The partitioner, the exporter and the reader all ask here."""

import math
from typing import Any

import torch
from torch.fx import Node

from serialization.operator_table import OPERATORS, family
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.user_operators import places

DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
)
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1
MAX_PIVOTS = 64  # The rows of a linear system. Each takes a dispatch over the whole matrix.

_DATA_DEPENDENT = "a size or a scalar depends on data"


def refusal(node: Node) -> str | None:
    """Why the delegate cannot take this call, or None if it can."""
    name = nodes.operator_name(node)
    args = {key: nodes.example(arg) for key, arg in nodes.arguments(node).items()}
    values = list(nodes.leaves([list(args.values()), nodes.example(node)]))
    if places.get(nodes.overload(node)) == "cpu":
        return "it is registered with on='cpu'"
    if name not in OPERATORS and nodes.overload(node) not in places:
        return _why_absent(node)
    if node.meta.get("unbacked_bindings"):  # The host must learn such a size from its own kernel.
        return _DATA_DEPENDENT
    if family(name) == "Size" and not isinstance(nodes.example(node), int | torch.SymInt):
        return "size arithmetic on the GPU is integer only"
    for value in values:
        if reason := value_refusal(value):
            return reason
    if (
        family(name) == "Linear system"
        and sizes.at_largest(args["matrices"].shape[-1]) > MAX_PIVOTS
    ):
        return f"a matrix may have over {MAX_PIVOTS} rows"
    limits = OPERATORS[name].limits if name in OPERATORS else ()
    return next((limit.reason for limit in limits if limit.applies(args)), None)


def data_refusal(node: Node) -> str | None:
    """For a runtime that must know every size from the inputs' sizes."""
    values = nodes.leaves(nodes.example([node, *node.all_input_nodes]))
    found = (size for value in values for size in getattr(value, "shape", [value]))
    is_data = any(isinstance(size, torch.SymInt) and sizes.depends_on_data(size) for size in found)
    return _DATA_DEPENDENT if is_data else None


def value_refusal(value: Any) -> str | None:
    """Why the delegate cannot hold this tensor or scalar, or None if it can."""
    if isinstance(value, torch.Tensor):
        return _tensor_refusal(value)
    if isinstance(value, torch.SymInt):
        is_open = sizes.depends_on_data(value) and not sizes.is_bounded(value)
        return _DATA_DEPENDENT if is_open else None
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return "an argument is a float or a bool that is computed at run time"
    if isinstance(value, complex):
        return "an argument is complex"
    return None


def _tensor_refusal(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"the GPU has no {nodes.dtype_name(tensor.dtype)}"
    if tensor.layout != torch.strided:
        return "a tensor is sparse"
    if tensor.dim() > MAX_RANK:
        return f"a tensor has rank {tensor.dim()}, and the limit is {MAX_RANK}"
    if any(sizes.depends_on_data(size) and not sizes.is_bounded(size) for size in tensor.shape):
        return _DATA_DEPENDENT
    uppers = [sizes.bounds(size)[1] for size in tensor.shape]
    if None in uppers:
        return "a dynamic size has no upper bound; give its Dim a max"
    count = math.prod(upper or 0 for upper in uppers)
    if count > MAX_ELEMENTS:
        return f"a tensor may have {count} elements, and the limit is {MAX_ELEMENTS}"
    return None


def _why_absent(node: Node) -> str:
    op = nodes.overload(node)
    if op is not None and torch.Tag.nondeterministic_seeded in op.tags:
        return "it is random; if that is not meant, call model.eval()"
    return data_refusal(node) or "there is no GPU kernel for it"
