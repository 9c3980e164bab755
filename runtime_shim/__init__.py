"""Runs ExecuTorch .pte files on Vulkan, without torch."""

import runtime_shim.shadowing  # noqa: F401 - must run before anything imports `serialization`.
from runtime_shim.compiler.shaders import ShaderWork
from runtime_shim.executorch_api import Runtime, Verification
from runtime_shim.host.functions import register_function
from runtime_shim.inputs import Signature, ValueSpec
from runtime_shim.player.device_array import DeviceArray
from runtime_shim.player.memory_limit import StreamingNote
from runtime_shim.program import Program, load
from runtime_shim.registration import register_shader

__all__ = [
    "DeviceArray",
    "Program",
    "Runtime",
    "ShaderWork",
    "Signature",
    "StreamingNote",
    "ValueSpec",
    "Verification",
    "load",
    "register_function",
    "register_shader",
]
