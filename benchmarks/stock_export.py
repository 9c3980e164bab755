"""Peak RSS of ExecuTorch's own Vulkan export, measured as `vkpte bench memory` measures ours.

python benchmarks/stock_export_memory.py resnet-50
"""

import argparse
import json
import logging
import tempfile
from typing import Any

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower

from vkpte.bench.workers import measure_export


def stock_export(model: Any, inputs: dict[str, torch.Tensor]) -> None:
    program = torch.export.export(model, (), inputs)
    lowered = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    with tempfile.TemporaryFile() as file:
        lowered.to_executorch().write_to_file(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `vkpte bench memory --model`")
    name = parser.parse_args().model
    logging.disable(logging.INFO)
    print(json.dumps({"model": name, **measure_export(name, stock_export)}, indent=2))
