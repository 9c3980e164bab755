"""Export must not copy the weights, however they are used."""

import subprocess
import sys

import pytest

_MEASURE = """
import re, sys, torch
from executorch import exir
from tests.export.checks import Model
from vulkan_backend import VulkanPartitioner, export

folder, linear = sys.argv[1], torch.nn.functional.linear

def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def stack(m, x, apply=linear):
    for w in m.ws:
        x = apply(x, w)
    return x

def bare(model, inputs, path):
    program = torch.export.export(model, inputs)
    edge = exir.to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    edge.to_executorch().save(path)

ways = {
    "plain": (stack, export),
    "ptd": (stack, lambda *a: export(*a, weights=folder + "/w.ptd")),
    "half": (stack, lambda *a: export(*a, precision="fp16")),
    "transposed": (lambda m, x: stack(m, x, torch.mm), export),
    "computed": (lambda m, x: stack(m, x, lambda x, w: linear(x, w * 2)), export),
    "two-partitions": (lambda m, x: stack(m, stack(m, x).lgamma()), export),
    "partitioner": (stack, bare),
}
for width in (8, 1024):  # The small round warms the imports.
    ws = torch.nn.ParameterList(torch.randn(width, width) for _ in range(2 + width // 32))
    for name, (body, write) in ways.items():
        open("/proc/self/clear_refs", "w").write("5")
        before = kib("VmRSS")
        write(Model(body, ws=ws), (torch.randn(1, width),), folder + "/model.pte")
        if width > 8:
            print(name, (kib("VmHWM") - before) * 1024 / sum(w.nbytes for w in ws))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak RSS from /proc")
def test_peak_memory_is_a_tenth_of_the_weights(tmp_path, pytestconfig):
    command = [sys.executable, "-c", _MEASURE, tmp_path]
    lines = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath).splitlines()
    peaks = {name: float(share) for name, share in map(str.split, lines)}
    assert len(peaks) == 7
    assert max(peaks.values()) <= 0.10, peaks
