"""That benchmarks/amd_compiler.py reads AMD's listings. No test asserts a target."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vulkan_backend import export

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "amd_compiler.py"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Mesa's RADV driver")
def test_it_finds_the_registers_and_the_loop_of_a_product(tmp_path):
    path = export(torch.nn.Linear(64, 64), (torch.randn(200, 64),), tmp_path / "m.pte").path
    output = subprocess.check_output([sys.executable, SCRIPT, path, "--json"])
    (pipeline,) = json.loads(output)["pipelines"]
    assert pipeline["shader"].startswith("gemm_shared")
    constants = pipeline["constants"]
    sums = constants["TILE"] * constants["PANELS"] * 16 // constants["THREADS"]
    assert pipeline["registers"] > sums
    assert (
        pipeline["loop_instructions"] > pipeline["loop_multiply_adds"] == sums * constants["STEP"]
    )
