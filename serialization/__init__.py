"""ExecuTorch's file formats, without torch: .pte, .ptd and the Vulkan delegate's graph."""

from serialization.errors import (
    DeviceError,
    DeviceLostError,
    DeviceMemoryError,
    ExportError,
    FileError,
    FormatError,
    InputError,
    IntegrityError,
    MissingDataError,
    UnsupportedError,
    VkpteError,
)
from serialization.io.byte_range import ByteRange
from serialization.named_data import NamedDataMap

__all__ = [
    "ByteRange",
    "DeviceError",
    "DeviceLostError",
    "DeviceMemoryError",
    "ExportError",
    "FileError",
    "FormatError",
    "InputError",
    "IntegrityError",
    "MissingDataError",
    "NamedDataMap",
    "UnsupportedError",
    "VkpteError",
]
