"""A .pte opened together with its metadata, its Vulkan graphs and its .ptd files."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from serialization import pte
from serialization.errors import (
    FormatError,
    InputError,
    IntegrityError,
    MissingDataError,
    UnsupportedError,
    VkpteError,
)
from serialization.extras.conditions import GRAPH_PREFIX
from serialization.extras.metadata import METADATA_KEY, METADATA_PREFIX, Metadata
from serialization.io.byte_range import ByteRange, StrPath
from serialization.io.flatbuffer import Reader
from serialization.limits import MAX_METADATA_BYTES, MAX_VALUES
from serialization.named_data import NamedDataMap, promised_digest
from serialization.pte.ptd import PtdFile, read_ptd
from serialization.pte.reader import read_pte
from serialization.pte.seal import Seal
from serialization.vk.delegate_blob import BACKEND_IDS, read_delegate
from serialization.vk.graph import HOST_BUFFER_PREFIX, VkGraph

Source = StrPath | bytes | bytearray | memoryview

XNNPACK = "XnnpackBackend"

# Magic, header size, and the graph's offset and size.
_HEADER = struct.Struct("<4x4sHII")
_MAGIC, _IDENTIFIER = b"XH00", b"XN01"
_CONSTANTS_SLOT, _SIZE_SLOT, _KEY_SLOT = 8, 1, 2


@dataclass(frozen=True, slots=True)
class DelegateGraph:
    graph: VkGraph
    inline: ByteRange


class Model:
    """Opening reads the structure and no weight. Files stay open until `close()`."""

    def __init__(self, source: Source, data: Iterable[Source] = (), verify: bool = True) -> None:
        self._stamps: dict[ByteRange, Hashable] = {}
        self.data_files: list[PtdFile] = []
        self.graphs: dict[ByteRange, DelegateGraph] = {}
        """The graph of each Vulkan delegate, keyed by its blob."""
        self.needed: dict[str, int] = {}
        """Every key that the program refers to, with the least size that it must have."""
        self.foreign_keys: dict[ByteRange, list[str] | None] = {}
        """The keys that each delegate of another backend reads, or None if only it knows them."""
        try:
            self.program = read_pte(self._open(source))
            self.origin = self.program.file.origin
            self._seal = Seal.open(self.program) if verify else None
            self.metadata = self._read_metadata()
            if verify and self.metadata.sealed and not self._seal:
                raise IntegrityError(
                    f"{self.origin}: the digest that its metadata promises is gone; the file is "
                    "damaged, or another tool rewrote it, in which case load it unverified"
                )
            self.data = NamedDataMap(self.program.named_data)
            self._read_methods()
            if METADATA_KEY not in self.program.named_data:
                self._gather_metadata()
            for item in data:
                self._attach(read_ptd(self._open(item)))
            if isinstance(source, str | os.PathLike):
                self._discover(Path(source))
        except BaseException:
            self.close()
            raise

    @property
    def sealed(self) -> bool:
        """Whether the file has a digest of its structure, which has then been checked."""
        return self._seal is not None

    @property
    def inline_bytes(self) -> int:
        """The size of the constants that lie inside the delegates' blobs."""
        return sum(source.inline.size for source in self.graphs.values())

    @property
    def has_unknown_needs(self) -> bool:
        """Whether a delegate may read any of the named data, and not only what is `needed`."""
        return None in self.foreign_keys.values()

    def delegate_blobs(self, method: pte.PteMethod) -> dict[int, ByteRange]:
        """The method's Vulkan delegate blobs, by the position of the calling instruction."""
        return {
            position: blob
            for position, step in enumerate(method.instructions)
            if isinstance(step, pte.DelegateCall)
            and (blob := method.delegates[step.delegate].blob) in self.graphs
        }

    def foreign_backends(self) -> list[str]:
        """The backends of the delegates that are not Vulkan's."""
        delegates = (item for method in self.program.methods.values() for item in method.delegates)
        return sorted({item.backend for item in delegates} - BACKEND_IDS)

    def check_shared_buffers(self) -> None:
        """Refuse a file in which a delegate could not see what a host writes to their buffer."""
        needed = set(self._remarks(HOST_BUFFER_PREFIX, self.program.methods.values()))
        values = (value for method in self.program.methods.values() for value in method.values)
        named = {value.name for value in values if isinstance(value, pte.PteTensor)}
        if missing := needed - named:
            raise UnsupportedError(
                f"{self.origin}: its methods share the buffer {min(missing)!r}, which one writes "
                "on the CPU, but the file does not name it there; give to_executorch() an "
                "ExecutorchBackendConfig(emit_mutable_buffer_names=True)"
            )

    def graphs_of(self, name: str) -> list[pte.PteMethod]:
        """A method, and then its variants for other sizes."""
        first = find_method(self, name)
        info = self.metadata.methods.get(name)
        return [first, *(find_method(self, each) for each in (info.variants if info else ()))]

    def method_names(self) -> list[str]:
        """Those that are no variant of another."""
        variants = {name for each in self.metadata.methods.values() for name in each.variants}
        return [name for name in self.program.methods if name not in variants]

    def conditions(self, method: pte.PteMethod) -> list[str]:
        """The conditions on the sizes of the method's inputs."""
        if info := self.metadata.methods.get(method.name):
            return info.conditions
        return self._remarks(GRAPH_PREFIX, [method])

    def missing(self) -> list[str]:
        return [key for key in self.needed if key not in self.data]

    def describe(self, key: str) -> str:
        """A key as a user knows it: by its parameter or object name, where the file has one."""
        names = self.metadata.weights.get(key) or [
            name for name, info in self.metadata.objects.items() if info.key == key
        ]
        return f"{names[0]!r} (key {key[:12]})" if names else repr(key)

    def require_data(self) -> None:
        """Raise unless every needed key is present, and large enough."""
        if missing := self.missing():
            found = {Path(item.file.origin).name for item in self.data_files}
            absent = [name for name in self.metadata.data_files if name not in found]
            remedy = (
                f"put {', '.join(map(repr, absent))} beside it, or give the path as data"
                if absent
                else "give the .ptd file that holds it as data"
            )
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise MissingDataError(
                f"{self.origin}: no data for {self.describe(missing[0])}{more}; {remedy}"
            )
        for key, size in self.needed.items():
            if (blob := self.data[key]).size < size:
                raise FormatError(
                    f"{blob.origin}: {self.describe(key)} has {blob.size} bytes, "
                    f"but {self.origin} needs {size}"
                )

    def check(self, key: str, content: bytes | memoryview) -> None:
        """Raise if `content`, just read, is not what a content-addressed key promises."""
        if not (digest := promised_digest(key)):
            self.check_constants()
        elif hashlib.sha256(content).hexdigest() != digest:
            raise IntegrityError(
                f"{self.data[key].origin}: {self.describe(key)} does not match its SHA256; "
                "the file is damaged, so fetch or export it again"
            )

    def check_constants(self) -> None:
        """In a sealed file, raise if any of the data that has no SHA256 key is damaged."""
        if self._seal:
            self._seal.check_constants(self.program.file)

    def check_unchanged(self, blob: ByteRange) -> None:
        """For bytes without a digest: raise if their file was written to since it was opened."""
        for file, stamp in self._stamps.items():
            if file.origin == blob.origin and file.stamp() != stamp:
                raise IntegrityError(f"{file.origin}: changed after it was loaded; load it again")

    def close(self) -> None:
        for file in self._stamps:
            file.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, source: Source) -> ByteRange:
        if isinstance(source, bytes | bytearray | memoryview):
            return ByteRange.from_bytes(source)
        file = ByteRange.open(source)
        self._stamps[file] = file.stamp()
        return file

    def _read_metadata(self) -> Metadata:
        blob = self.program.named_data.get(METADATA_KEY)
        if blob is None:
            return Metadata()
        if blob.size > MAX_METADATA_BYTES:
            raise FormatError(
                f"{self.origin}: {blob.size} bytes of metadata; the limit is {MAX_METADATA_BYTES}"
            )
        return Metadata.from_bytes(blob.read(), self.origin)

    def _remarks(self, prefix: str, methods: Iterable[pte.PteMethod]) -> list[str]:
        """The strings with this prefix in the methods' graphs, without it."""
        blobs = dict.fromkeys(b for each in methods for b in self.delegate_blobs(each).values())
        texts = (v for blob in blobs for v in self.graphs[blob].graph.values if isinstance(v, str))
        return list(dict.fromkeys(t.removeprefix(prefix) for t in texts if t.startswith(prefix)))

    def _gather_metadata(self) -> None:
        whole, rounds = self.metadata, []
        for method in self.program.methods.values():
            for text in self._remarks(METADATA_PREFIX, [method]):
                part = Metadata.from_bytes(text.encode(), self.origin)
                if (info := part.methods.get("")) and method.name not in whole.methods:
                    conditions = self.conditions(method)
                    whole.methods[method.name] = replace(info, conditions=conditions, variants=[])
                whole.weights |= part.weights
                whole.data_files = list(dict.fromkeys([*whole.data_files, *part.data_files]))
                rounds.append(part.int8_activations)
        whole.int8_activations = bool(rounds) and all(rounds)

    def _read_methods(self) -> None:
        needs = [(info.key, 0) for info in self.metadata.objects.values()]
        unclaimed = self.program.file.size
        for method in self.program.methods.values():
            needs += [
                (value.name, value.layout.nbytes)
                for value in method.values
                if isinstance(value, pte.PteTensor) and value.external
            ]
            for delegate in method.delegates:
                is_vulkan = delegate.backend in BACKEND_IDS
                if delegate.blob in (self.graphs if is_vulkan else self.foreign_keys):
                    continue
                # Overlapping blobs would make the work of parsing quadratic in the file's size.
                if (unclaimed := unclaimed - delegate.blob.size) < 0:
                    raise FormatError(f"{self.origin}: damaged .pte: its delegates overlap")
                if not is_vulkan:
                    found = xnnpack_keys(delegate.blob) if delegate.backend == XNNPACK else None
                    self.foreign_keys[delegate.blob] = None if found is None else list(dict(found))
                    needs += found or []
                    continue
                graph, inline = read_delegate(delegate.blob)
                self.graphs[delegate.blob] = DelegateGraph(graph, inline)
                needs += [(c.named_key, c.length) for c in graph.constants if c.named_key]
        for key, size in needs:
            self.needed[key] = max(size, self.needed.get(key, 0))

    def _attach(self, file: PtdFile) -> None:
        self.data_files.append(file)
        self.data.add(file.named_data)

    def _discover(self, path: Path) -> None:
        """Look beside the .pte for what is missing: in the files it names, then in the rest."""
        named = [path.with_name(name) for name in self.metadata.data_files]
        named = named or [path.with_suffix(".ptd")]
        for candidate in named:
            if (self.missing() or self.has_unknown_needs) and os.path.isfile(candidate):
                self._attach(read_ptd(self._open(candidate)))
        if not self.missing():
            return
        for candidate in sorted(set(path.parent.glob("*.ptd")) - set(named)):
            # Only a digest proves that a blob in an unlisted file is the right one: another model's
            # "linear.weight" would load, and answer wrongly.
            wanted = [
                key
                for key in self.missing()
                if promised_digest(key) or candidate.name == "_default_external_constant.ptd"
            ]
            if not wanted:
                continue
            with contextlib.suppress(VkpteError):  # A damaged neighbour is not this model's fault.
                file = read_ptd(self._open(candidate))
                if found := {key: file.named_data[key] for key in wanted if key in file.named_data}:
                    self.data_files.append(file)
                    self.data.add(found)
                else:
                    del self._stamps[file.file]
                    file.file.close()


def find_method(model: Model, name: str) -> pte.PteMethod:
    methods = model.program.methods
    if not isinstance(name, str) or name not in methods:
        known = ", ".join(map(repr, methods))
        raise InputError(f"{model.origin} has no method {name!r}; it has {known}")
    return methods[name]


def xnnpack_keys(blob: ByteRange) -> list[tuple[str, int]] | None:
    """The named data that an XNNPACK delegate reads. Nothing else of its blob is understood here.

    Each key with its size, or None for another version of the format.
    """
    header = blob.slice(0, _HEADER.size, "an XNNPACK delegate's header").read()
    magic, _, offset, size = _HEADER.unpack(header)
    if magic != _MAGIC:
        return None
    graph = blob.slice(offset, size, "an XNNPACK graph")
    if graph.slice(4, len(_IDENTIFIER), "an XNNPACK graph").read() != _IDENTIFIER:
        return None
    root = Reader(graph, _IDENTIFIER, "XNNPACK graph").root
    constants = root.tables(_CONSTANTS_SLOT, MAX_VALUES, "constants")
    return [(key, c.scalar(_SIZE_SLOT, "Q")) for c in constants if (key := c.string(_KEY_SLOT))]
