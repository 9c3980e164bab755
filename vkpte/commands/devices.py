"""`vkpte devices`."""

import dataclasses

from vkpte.commands.options import Json
from vkpte.output import print_json, print_table, size_text


def devices(as_json: Json = False) -> None:
    """List the usable Vulkan devices, best first."""
    from runtime_shim.device import list_devices

    found = list_devices()
    if as_json:
        print_json([dataclasses.asdict(device) for device in found])
        return
    print_table(
        [">Index", "Name", "Kind", "Driver", "Vulkan", ">Memory", ">Largest binding"],
        [
            (
                device.index,
                device.name,
                device.kind,
                device.driver,
                device.api_version,
                size_text(device.memory_bytes),
                size_text(device.max_binding_bytes),
            )
            for device in found
        ],
    )
