"""Kernels that load through device addresses get no bounds check from the driver."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import vulkan_backend

# Each large block ends at a page that cannot be read. A software driver's shaders then crash on it.
GUARDED = """
import ctypes, mmap, sys, numpy, runtime_shim
from runtime_shim.player.device.memory import Block

create = Block._create

def guarded(block, size, host):
    create(block, size + mmap.PAGESIZE, host)
    end = block.mapped and ctypes.addressof(ctypes.c_char.from_buffer(block.mapped)) + size
    if size > 4 << 20 and end and end % mmap.PAGESIZE == 0:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        print("guarded")

Block._create = guarded
with runtime_shim.load(sys.argv[1]) as program:
    program.run(numpy.ones(program.methods["forward"].inputs[0].shape, "f4"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="calls mprotect")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(1031, 1024), (7, 1031)), (nn.Conv2d(127, 1024, 3), (1, 127, 4, 4))],
)
def test_a_sum_with_a_tail_reads_nothing_past_its_weight(layer, shape, tmp_path):
    vulkan_backend.export(layer, (torch.ones(shape),), tmp_path / "m.pte")
    command = [sys.executable, "-c", GUARDED, tmp_path / "m.pte"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if not done.stdout:
        pytest.skip("this device's memory cannot be given a guard page")
