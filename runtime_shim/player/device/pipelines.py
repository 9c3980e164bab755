"""Compute pipelines, made on first use, with the driver's cache kept on disk."""

import contextlib
import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from runtime_shim.player.device.native import checked, vk
from serialization.errors import DeviceError, FileError
from serialization.io.atomic import atomic_write
from serialization.plan import Pipeline

_DIGEST_BYTES = 32
_FULL_SUBGROUPS = 2  # VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT


def cache_folder() -> Path:
    return Path(os.environ.get("VKPTE_CACHE") or platformdirs.user_cache_dir("vkpte"))


@dataclass(frozen=True, slots=True)
class CompiledPipeline:
    handle: Any
    layout: Any
    set_layout: Any


class Pipelines:
    """A device's compiled kernels."""

    def __init__(self, device: Any, cache_id: str, flags: int = 0) -> None:
        """`flags` are the VkPipelineCreateFlags of every pipeline."""
        self._device, self._flags = device, flags
        self._path = cache_folder() / f"pipelines-{cache_id}.bin"
        self._pipelines: dict[Pipeline, CompiledPipeline] = {}
        self._layouts: dict[int, tuple[Any, Any]] = {}
        self.compile_seconds = 0.0
        saved = self._read_cache()
        self._saved_bytes, self._saved_count = len(saved), 0
        try:
            self._cache = self._open_cache(saved)
        except DeviceError:  # A driver may refuse a cache that it should have ignored.
            self._cache, self._saved_bytes = self._open_cache(b""), 0

    def _open_cache(self, saved: bytes) -> Any:
        # Some drivers fail on a pointer to no data.
        data = vk.ffi.from_buffer(saved) if saved else None
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=data)
        with checked("opening the pipeline cache"):
            return vk.vkCreatePipelineCache(self._device, info, None)

    def __len__(self) -> int:
        return len(self._pipelines)

    def get(self, pipeline: Pipeline) -> CompiledPipeline:
        if pipeline not in self._pipelines:
            start = time.perf_counter()
            with checked(f"compiling the shader {pipeline.shader}"):
                self._pipelines[pipeline] = self._compile(pipeline)
            self.compile_seconds += time.perf_counter() - start
        return self._pipelines[pipeline]

    def _compile(self, pipeline: Pipeline) -> CompiledPipeline:
        set_layout, layout = self._layout(max(pipeline.bindings))
        code, constants = pipeline.code, dict(pipeline.constants)
        values = np.array(list(constants.values()), np.int32)
        entries = [
            vk.VkSpecializationMapEntry(constantID=constant, offset=4 * i, size=4)
            for i, constant in enumerate(constants)
        ]
        # The binding drops a nested struct's pointers unless a variable keeps the struct alive.
        data = vk.ffi.from_buffer(values)
        special = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=values.nbytes, pData=data)
        source = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = vk.vkCreateShaderModule(self._device, source, None)
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=pipeline.subgroup_size
        )
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=size if pipeline.subgroup_size else None,
                flags=_FULL_SUBGROUPS if pipeline.full_subgroups else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
                pSpecializationInfo=special,
            )
            info = vk.VkComputePipelineCreateInfo(flags=self._flags, stage=stage, layout=layout)
            handle = vk.vkCreateComputePipelines(self._device, self._cache, 1, [info], None)[0]
        finally:
            vk.vkDestroyShaderModule(self._device, module, None)
        return CompiledPipeline(handle, layout, set_layout)

    def _layout(self, buffers: int) -> tuple[Any, Any]:
        if buffers not in self._layouts:
            kinds = [vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER]
            kinds += [vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER] * buffers
            bindings = [
                vk.VkDescriptorSetLayoutBinding(
                    binding=i,
                    descriptorType=kind,
                    descriptorCount=1,
                    stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                )
                for i, kind in enumerate(kinds)
            ]
            info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
            set_layout = vk.vkCreateDescriptorSetLayout(self._device, info, None)
            info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set_layout])
            self._layouts[buffers] = set_layout, vk.vkCreatePipelineLayout(self._device, info, None)
        return self._layouts[buffers]

    def _read_cache(self) -> bytes:
        """Drivers do not check a cache for damage, so our file starts with a SHA256 of the rest."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return b""
        data = stored[_DIGEST_BYTES:]
        return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else b""

    def save(self) -> None:
        """Write the cache if it has grown. A folder that cannot be written only costs time."""
        if self._saved_count == len(self._pipelines):
            return
        self._saved_count = len(self._pipelines)
        size = vk.ffi.new("size_t*")
        failed = vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.NULL)
        if failed or size[0] <= self._saved_bytes:
            return
        data = bytearray(size[0])
        if vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.from_buffer(data)):
            return
        del data[size[0] :]
        self._saved_bytes = len(data)
        with contextlib.suppress(OSError, FileError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(hashlib.sha256(data).digest() + data)

    def close(self) -> None:
        for pipeline in self._pipelines.values():
            vk.vkDestroyPipeline(self._device, pipeline.handle, None)
        for set_layout, layout in self._layouts.values():
            vk.vkDestroyPipelineLayout(self._device, layout, None)
            vk.vkDestroyDescriptorSetLayout(self._device, set_layout, None)
        vk.vkDestroyPipelineCache(self._device, self._cache, None)
