"""Reads arrays by name from a .safetensors or a .ptd file."""

import contextlib
from pathlib import Path

import numpy as np

from runtime_shim.host.cpu_values import shaped
from serialization import ByteRange, FormatError, InputError
from serialization.errors import first_line
from serialization.pte.ptd import is_ptd, read_ptd


def read_named_tensors(path: Path) -> dict[str, np.ndarray]:
    return _from_ptd(path) if is_ptd(path) else _from_safetensors(path)


def _from_safetensors(path: Path) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                import ml_dtypes  # noqa: F401 - teaches numpy that type, and is slow to import.
            return {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} is no readable .safetensors: {first_line(error)}") from None


def _from_ptd(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with contextlib.closing(ByteRange.open(path)) as file:
        index = read_ptd(file)
        for name, blob in index.named_data.items():
            if name not in index.layouts:
                raise InputError(
                    f"{path} has no shape for {name!r}; give a .ptd whose keys are the weights' "
                    "names, as ExecuTorch's external_constants writes, or a .safetensors"
                )
            arrays[name] = shaped(np.frombuffer(blob.read(), np.uint8), index.layouts[name])
    return arrays
