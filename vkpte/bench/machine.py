"""What a figure was measured on."""

import os
import platform
from typing import Any

from runtime_shim.player.device.physical import choose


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
