"""Files made by ExecuTorch's own Vulkan exporter."""

import functools

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns
from executorch.exir import to_edge_transform_and_lower

from serialization.model import Model

# It traces its fusion patterns again for every partition, which takes seconds.
for _entry in fusable_patterns.values():
    if _entry.get_graphs_fn:
        _entry.get_graphs_fn = functools.cache(_entry.get_graphs_fn)


def stock_export(model, inputs, folder, options=None, dynamic_shapes=None):
    """The file's path, and the names that its delegates call."""
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    traced = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    lowered = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner(options or {})])
    program, path = lowered.to_executorch(), folder / "stock.pte"
    path.write_bytes(program.buffer)
    program.write_tensor_data_to_file(folder)
    with Model(path) as opened:
        return path, {call.name for item in opened.graphs.values() for call in item.graph.chain}
