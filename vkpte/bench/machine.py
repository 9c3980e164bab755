"""What a figure is measured on: the machine, and the set of kernels."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runtime_shim.player.device import open_device
from runtime_shim.player.device.physical import choose

GPU_KERNELS = "vkpte, GPU kernels"


def describe_machine(device: str | None) -> dict[str, Any]:
    info = choose(device).info
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "device": info.name,
        "driver": info.driver,
        "cpu_cores": cores,
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


def has_own_kernels(device: str | None) -> bool:
    """A CPU driver has, so there the benchmarks also time the kernels that a GPU gets."""
    return not open_device(device).limits.gpu


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Programs that are loaded inside keep a GPU's kernels afterwards."""
    before = os.environ.get("VKPTE_FORCE", "")
    os.environ["VKPTE_FORCE"] = f"{before},gpu"
    try:
        yield
    finally:
        os.environ["VKPTE_FORCE"] = before
