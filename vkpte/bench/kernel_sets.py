"""A CPU driver has kernels of its own, so there the benchmarks also time those that a GPU gets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from runtime_shim.player.device import open_device

GPU_KERNELS = "vkpte, GPU kernels"


def has_own_kernels(device: str | None) -> bool:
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
