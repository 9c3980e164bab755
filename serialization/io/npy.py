"""Arrays as members of a zip archive, as in a .npz file. Nothing is pickled."""

import zipfile
import zlib
from tokenize import TokenError

import numpy as np

DAMAGE = (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error)
"""What numpy and zipfile raise for a damaged file."""


def storable(array: np.ndarray) -> np.ndarray:
    """The array in a form that .npy can hold: bfloat16 as float32, and None as an empty array."""
    if array.dtype == object:
        return np.empty(0)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def add_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array, allow_pickle=False)
