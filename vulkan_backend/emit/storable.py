"""The tensors that no .pte can hold, on the GPU or off it."""

import math

import torch
from torch.fx import GraphModule

from serialization.dtypes import ScalarType
from serialization.errors import ExportError
from serialization.limits import MAX_RANK, MAX_TENSOR_BYTES
from vulkan_backend.compat import sizes
from vulkan_backend.fx import nodes


def refuse_unstorable(host: GraphModule) -> None:
    """Raise here, where the node can be named. The file's reader would refuse them too."""
    for node in (node for part in nodes.graph_modules(host) for node in part.graph.nodes):
        for value in nodes.leaves(nodes.example(node)):
            if isinstance(value, torch.Tensor) and (problem := _problem(value)):
                given = node.op == "placeholder"
                what = f"'{node.name}'" if given else f"the result of {nodes.origin(node)}"
                raise ExportError(f"a .pte cannot hold {what}: {problem}")


def _problem(tensor: torch.Tensor) -> str | None:
    if (dtype := nodes.dtype_name(tensor.dtype)) not in ScalarType.__members__:
        return f"the format has no {dtype}"
    if tensor.dim() > MAX_RANK:
        return f"it has rank {tensor.dim()}, and the limit is {MAX_RANK}"
    size = math.prod(filter(None, map(sizes.at_largest, tensor.shape))) * tensor.element_size()
    if size <= MAX_TENSOR_BYTES:
        return None
    if any(map(sizes.depends_on_data, tensor.shape)):
        return "its size depends on data; give that an upper bound with torch._check"
    return f"it may take {size} bytes, and the limit is {MAX_TENSOR_BYTES}"
