"""ExecuTorch's own Vulkan export, measured as `vkpte bench memory` measures ours.

python benchmarks/stock_export.py resnet-50 --keep FOLDER
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import to_edge_transform_and_lower

from serialization.io.atomic import atomic_write
from vkpte.bench.workers import measure_export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `vkpte bench memory --model`")
    parser.add_argument("--keep", type=Path, help="a folder for `vkpte bench speed --stock-files`")
    args = parser.parse_args()
    logging.disable(logging.INFO)

    def export(model: Any, inputs: dict[str, torch.Tensor]) -> None:
        program = torch.export.export(model, (), inputs)
        lowered = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
        with atomic_write(Path(args.keep or scratch, f"{Path(args.model).name}.pte")) as file:
            lowered.to_executorch().write_to_file(file)

    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({"model": args.model, **measure_export(args.model, export)}, indent=2))


if __name__ == "__main__":
    main()
