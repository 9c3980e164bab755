"""Model inputs and outputs as .npy and .npz files. Nothing is pickled or unpickled."""

import os
import wave
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime_shim import Program, ValueSpec
from runtime_shim.inputs import arrange
from serialization import FileError, FormatError, InputError
from serialization.dtypes import ScalarType
from serialization.io import npy
from serialization.io.atomic import atomic_write, check_target
from vkpte.files.file_kinds import mistaken_kind

_MAX_MADE_UP = 1 << 28


def read_inputs(items: Sequence[str]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Arrays by position and by name, from `FILE.npy`, `NAME=FILE.npy` and `FILE.npz` items."""
    positional: list[np.ndarray] = []
    named: dict[str, np.ndarray] = {}
    for item in items:
        name, path = split_item(item)
        arrays = _read(path)
        if name and len(arrays) != 1:
            raise InputError(f"{path} holds {len(arrays)} arrays, but {name!r} takes one")
        # `np.savez` calls its positional arguments arr_0, arr_1 and so on.
        unnamed = [f"arr_{index}" for index in range(len(arrays))]
        if name:
            arrays = {name: next(iter(arrays.values()))}
        else:
            positional += [arrays.pop(key) for key in unnamed if key in arrays]
        if twice := arrays.keys() & named.keys():
            raise InputError(f"the input {twice.pop()!r} is given twice")
        named |= arrays
    return positional, named


def split_item(item: str) -> tuple[str, str]:
    """The name, which may be empty, and the path."""
    name, _, path = ("", "", item) if os.path.exists(item) else item.partition("=")
    return (name, path) if path else ("", item)


def read_arguments(
    program: Program, method: str, items: Sequence[str], file: Path | None = None
) -> Sequence[Any]:
    """Read the inputs, in the order in which the method takes them. Errors name `file`."""
    label = f"{file}: method {method!r}" if file else f"the method {method!r}"
    return arrange(program.signature(method).inputs, *read_inputs(items), label)


def made_up(spec: ValueSpec) -> np.ndarray:
    """Floats are random. Integers are 0, the one index that is always in range, or a default."""
    if spec.shape is None or np.prod(spec.shape, dtype=float) > _MAX_MADE_UP:
        raise InputError(f"cannot make up the input {spec.name!r}, {spec}; give --inputs")
    dtype = ScalarType[spec.dtype].numpy()
    if spec.default:
        return np.full(spec.shape, spec.default.fill, dtype)
    if "float" not in spec.dtype:
        return np.zeros(spec.shape, dtype)
    return np.asarray(np.random.default_rng(0).standard_normal(spec.shape, np.float32), dtype)


def _read(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise _not_arrays(path)
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            arrays = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise FileError(f"{path}: cannot open: {error.strerror or error}") from None
    except npy.DAMAGE as error:
        raise FormatError(f"{path}: cannot read its arrays: {error}") from None
    # numpy opens any zip file, and gives the members that are not arrays as bytes.
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise _not_arrays(path)
    return arrays


def _not_arrays(path: str) -> FormatError:
    kind = mistaken_kind(path)
    return FormatError(f"{path}: not a .npy or .npz file, as numpy saves{f': {kind}' * bool(kind)}")


def check_destination(path: Path, count: int) -> None:
    """Raise, before a run, if its `count` outputs cannot be written to `path`."""
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"{path}: the output's name must end in .npz or .npy")
    if path.suffix == ".npy" and count != 1:
        raise InputError(f"{path}: a .npy holds one array, but there are {count}; use .npz")
    check_target(path)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    stored = {name: npy.storable(array) for name, array in arrays.items()}
    with atomic_write(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(stored.values())), allow_pickle=False)
            return
        # Not `np.savez`, which takes names as keywords and so cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in stored.items():
                member = name.replace("/", "_").replace("\\", "_")
                npy.add_array(archive, f"{member}.npy", array)


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """One channel of 16 bits, from floats between -1 and 1."""
    with atomic_write(path) as file, wave.open(file, "wb") as audio:
        audio.setparams((1, 2, rate, len(samples), "NONE", ""))
        audio.writeframes(np.round(np.clip(samples, -1, 1) * 32767).astype(np.int16).tobytes())
