"""Whether the GPU supports a call. The partitioner, the exporter and the reader all ask here."""

import math
from typing import Any

import torch
from torch.fx import Node

from serialization.operator_table import OPERATORS, family
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes

DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
)
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1

_DATA_DEPENDENT = "a size or a scalar depends on data"


def refusal(node: Node) -> str | None:
    """Why the delegate cannot take this call, or None if it can."""
    name = nodes.operator_name(node)
    args = {key: nodes.example(arg) for key, arg in nodes.arguments(node).items()}
    values = list(nodes.leaves([list(args.values()), nodes.example(node)]))
    if name not in OPERATORS:
        return _why_absent(node, values)
    if family(name) == "Size" and not isinstance(nodes.example(node), int | torch.SymInt):
        return "size arithmetic on the GPU is integer only"
    for value in values:
        if reason := value_refusal(value):
            return reason
    return next((limit.reason for limit in OPERATORS[name].limits if limit.applies(args)), None)


def value_refusal(value: Any) -> str | None:
    """Why the delegate cannot hold this tensor or scalar, or None if it can."""
    if isinstance(value, torch.Tensor):
        return _tensor_refusal(value)
    if isinstance(value, torch.SymInt):
        return _DATA_DEPENDENT if sizes.depends_on_data(value) else None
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
    if any(sizes.depends_on_data(size) for size in tensor.shape):
        return _DATA_DEPENDENT
    uppers = [sizes.bounds(size)[1] for size in tensor.shape]
    if None in uppers:
        return "a dynamic size has no upper bound; give its Dim a max"
    count = math.prod(upper or 0 for upper in uppers)
    if count > MAX_ELEMENTS:
        return f"a tensor may have {count} elements, and the limit is {MAX_ELEMENTS}"
    return None


def _why_absent(node: Node, values: list[Any]) -> str:
    op = nodes.overload(node)
    if op is not None and torch.Tag.nondeterministic_seeded in op.tags:
        return "it is random; if that is not meant, call model.eval()"
    if any(value_refusal(value) == _DATA_DEPENDENT for value in values):
        return _DATA_DEPENDENT
    return "there is no GPU kernel for it"
