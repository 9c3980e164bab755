"""Every error that a user can cause. Messages are one line: what, where, and what to do."""


class VkpteError(Exception):
    """Base of all vkpte errors."""


class FileError(VkpteError):
    """A file cannot be opened, read or written."""


class FormatError(VkpteError):
    """A file is not what its format says it must be."""


class MissingDataError(VkpteError):
    """A named blob is in none of the files that were given or found."""


class IntegrityError(VkpteError):
    """Bytes do not match the digest that names them."""


class UnsupportedError(VkpteError):
    """A well-formed file asks for something that this runtime or device does not offer."""


class InputError(VkpteError):
    """An argument or a model input is wrong."""


class DeviceError(VkpteError):
    """There is no usable Vulkan device, or it failed."""


class ExportError(VkpteError):
    """A model cannot be exported."""


class DeviceMemoryError(DeviceError):
    """The device has no memory left. The program stays usable."""


class DeviceLostError(DeviceError):
    """The driver reset the device. Its programs must be loaded again."""


def first_line(error: BaseException) -> str:
    """What a library's error says, for one of ours to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A violated constraint says what is wrong on its second line.
    detail = [line for line in lines[1:2] if line.startswith("- ")]
    return " ".join([*lines[:1], *detail]) or type(error).__name__
