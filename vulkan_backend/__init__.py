"""Export PyTorch models to ExecuTorch .pte files that run on Vulkan."""

import vulkan_backend.shadowing  # noqa: F401 - must run before anything imports `serialization`.
from vulkan_backend.backend import BACKEND_ID
from vulkan_backend.exporter import export
from vulkan_backend.frontend.interface import optional
from vulkan_backend.fx.user_operators import register_operator
from vulkan_backend.partitioner import VulkanPartitioner
from vulkan_backend.quantise.samples import Calibration
from vulkan_backend.report import ExportReport

__all__ = [
    "BACKEND_ID",
    "Calibration",
    "ExportReport",
    "VulkanPartitioner",
    "export",
    "optional",
    "register_operator",
]
