"""The only layer that calls Vulkan: devices, memory, pipelines and command buffers."""

from runtime_shim.player.device.device import Device, open_device
from runtime_shim.player.device.physical import DeviceInfo, list_devices

__all__ = ["Device", "DeviceInfo", "list_devices", "open_device"]
