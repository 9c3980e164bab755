"""Runs ExecuTorch .pte files on Vulkan, without torch."""

import runtime_shim.shadowing  # noqa: F401 - must run before anything imports `serialization`.
from runtime_shim.inputs import Signature, ValueSpec
from runtime_shim.program import Program, load

__all__ = ["Program", "Signature", "ValueSpec", "load"]
