"""The variants that `vkpte tune` found fastest, kept by device and driver."""

import json
from collections.abc import Mapping
from pathlib import Path

from runtime_shim.player.device import Device
from runtime_shim.player.device.pipelines import cache_folder
from serialization.errors import FileError
from serialization.io.atomic import atomic_write


def choices_path(device: Device) -> Path:
    return cache_folder() / f"tuned-{device.adapter.cache_id}.json"


def read_choices(device: Device) -> dict[str, str]:
    """The fastest variant by matrix product. A missing or damaged file gives no choices."""
    try:
        choices = json.loads(choices_path(device).read_bytes())
        return {problem: name for problem, name in choices.items() if isinstance(name, str)}
    except (OSError, ValueError, AttributeError):
        return {}


def add_choices(device: Device, choices: Mapping[str, str]) -> None:
    path = choices_path(device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"{path.parent}: cannot create: {error.strerror}; set VKPTE_CACHE"
        ) from None
    with atomic_write(path) as file:
        file.write(json.dumps(read_choices(device) | dict(choices), indent=1).encode())
