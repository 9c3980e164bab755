"""Stands between the runtime and Vulkan, and edits each shader as its pipeline is made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from runtime_shim.player.device import device as devices
from runtime_shim.player.device.native import vk
from tests.liberties.edits import edited

_FULL_SUBGROUPS = 2


def _promises_subgroup_size(stage: Any) -> bool:
    """The only structure that the runtime chains to a stage is the required size."""
    return bool(stage.flags & _FULL_SUBGROUPS or stage.pNext)


@contextmanager
def taking_liberties() -> Iterator[None]:
    """Devices that are opened meanwhile are apart from all others, and are closed at the end."""
    make_module, make_pipelines, codes = vk.vkCreateShaderModule, vk.vkCreateComputePipelines, {}

    def create_module(device: Any, info: Any, allocator: Any) -> Any:
        module = make_module(device, info, allocator)
        codes[module] = vk.ffi.buffer(info.pCode, info.codeSize)[:]
        return module

    def create_pipelines(device: Any, cache: Any, count: int, infos: Any, allocator: Any) -> Any:
        (stage,) = (info.stage for info in infos)
        code = edited(codes.pop(stage.module), _promises_subgroup_size(stage))
        source = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        stage.module = make_module(device, source, allocator)
        try:
            return make_pipelines(device, cache, count, infos, allocator)
        finally:
            vk.vkDestroyShaderModule(device, stage.module, allocator)

    with (
        mock.patch.object(vk, "vkCreateShaderModule", create_module),
        mock.patch.object(vk, "vkCreateComputePipelines", create_pipelines),
        mock.patch.object(devices, "_open", {}) as opened,
    ):
        try:
            yield
        finally:
            for device in opened.values():
                device.close()
