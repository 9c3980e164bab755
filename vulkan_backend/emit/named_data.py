"""Collects one export's named blobs, each once, and says which file each belongs in."""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from serialization.dtypes import ScalarType, TensorLayout
from serialization.errors import InputError
from serialization.extras.metadata import ObjectInfo
from serialization.segments import Entry
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.fx.nodes import dtype_name
from vulkan_backend.fx.signature import FxWeight
from vulkan_backend.ir.constant import Constant


class NamedData:
    def __init__(self, program: Path, weights: Path | None) -> None:
        self._program, self._weights = program, weights
        self.entries: dict[str, Entry] = {}
        self.places: dict[str, Path] = {}
        self.names: dict[str, list[str]] = {}
        """Each weight's key, and the parameters that it holds."""

    def add_weight(self, blob: HashedConstant) -> None:
        self._add(blob.key, blob, None)

    def add_cpu_tensor(self, weight: FxWeight) -> str | None:
        """The key of a CPU operator's tensor, or None if it stays a constant of the .pte."""
        if self._weights is None:
            return None
        tensor = weight.tensor
        (blob,) = Hashes().of(Constant.of(tensor, (weight.name,)), tensor.dtype)
        scalar_type = ScalarType[dtype_name(tensor.dtype)]
        layout = TensorLayout(scalar_type, tuple(tensor.shape), tuple(range(tensor.dim())))
        # A key has one layout, and the same bytes may be two tensors.
        key = blob.key
        if key in self.entries and self.entries[key].layout not in (None, layout):
            key = ".".join([key, scalar_type.name, *map(str, tensor.shape)])
        self._add(key, blob, layout)
        return key

    def add_objects(self, objects: Mapping[str, Any] | None) -> dict[str, ObjectInfo]:
        if not isinstance(objects, Mapping | None):
            raise InputError(f"objects is a {type(objects).__name__}; give a dict keyed by name")
        described = {}
        for name, value in (objects or {}).items():
            content, kind = _serialise(name, value)
            key = hashlib.sha256(content).hexdigest()
            self.entries.setdefault(key, Entry.of(key, content))
            self.places[key] = self._program
            described[name] = ObjectInfo(key, kind)
        return described

    def by_file(self) -> dict[Path, list[Entry]]:
        files: dict[Path, list[Entry]] = {self._program: []}
        if self._weights is not None:
            files[self._weights] = []
        for key, entry in self.entries.items():
            files.setdefault(self.places[key], []).append(entry)
        return files

    def _add(self, key: str, blob: HashedConstant, layout: TensorLayout | None) -> None:
        entry = self.entries.setdefault(key, Entry(key, blob.size, blob.write))
        self.entries[key] = replace(entry, layout=layout or entry.layout)
        self.places.setdefault(key, self._place(blob.tag))
        self.names[key] = list(dict.fromkeys([*self.names.get(key, ()), *blob.constant.names]))

    def _place(self, tag: str | None) -> Path:
        if tag is None:
            return self._weights or self._program
        if not tag or Path(tag).name != tag:
            raise InputError(f"the delegate_constant_tag {tag!r} is not a plain file name")
        return self._program.with_name(tag if tag.endswith(".ptd") else f"{tag}.ptd")


def _serialise(name: Any, value: Any) -> tuple[bytes, str]:
    if not isinstance(name, str) or not name:
        raise InputError(f"an object's name must be a non-empty string, not {name!r}")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), "bytes"
    if not isinstance(value, torch.ScriptObject):
        raise InputError(
            f"object '{name}' is a {type(value).__name__}; give bytes or a custom-class object"
        )
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except RuntimeError as error:
        raise InputError(
            f"object '{name}' cannot be serialised; its class needs def_pickle"
        ) from error
    return buffer.getvalue(), "torch"
