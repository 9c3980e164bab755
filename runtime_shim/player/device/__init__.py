"""The only layer that calls Vulkan: devices, memory, pipelines and command buffers."""

from runtime_shim.player.device.adapters import DeviceInfo, list_devices
from runtime_shim.player.device.device import Device, open_device

__all__ = ["Device", "DeviceInfo", "list_devices", "open_device"]
