"""The weights of a .pte or .ptd file: listing them, comparing them and moving them."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from serialization import ByteRange, InputError, pte
from serialization.atomic import atomic_write
from serialization.debug_info import debug_keys
from serialization.dtypes import VK_SCALAR_TYPES, TensorLayout
from serialization.file_set import split_into_shards, write_files
from serialization.metadata import METADATA_KEY
from serialization.model import Model
from serialization.named_data import is_digest
from serialization.ptd import is_ptd, read_ptd, write_ptd
from serialization.pte_writer import rewrite_pte
from serialization.segments import Entry
from serialization.vk_graph import VkTensor

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Weight:
    key: str
    names: list[str]
    layout: TensorLayout | None
    size: int
    blob: ByteRange | None
    """None if no file that was given or found holds it."""

    def digest(self) -> str:
        return self.key if is_digest(self.key) or not self.blob else self.blob.sha256()


@contextlib.contextmanager
def open_weights(
    path: Path, data: Sequence[Path] = (), *, complete: bool = False
) -> Iterator[list[Weight]]:
    """The weights of either kind of file. With `complete`, a missing one is an error."""
    if is_ptd(path):
        with contextlib.closing(ByteRange.open(path)) as file:
            ptd = read_ptd(file)
            yield [
                Weight(key, [], ptd.layouts.get(key), blob.size, blob)
                for key, blob in ptd.named_data.items()
            ]
    else:
        with Model(path, data) as model:
            if complete:
                model.require_data()
            yield weights_of(model)


def weights_of(model: Model) -> list[Weight]:
    """All named data but vkpte's metadata, its debug information and the stored objects."""
    layouts: dict[str, TensorLayout] = {}
    for method in model.program.methods.values():
        for value in method.values:
            if isinstance(value, pte.Tensor) and value.external:
                layouts.setdefault(value.name, value.layout)
    for source in model.graphs.values():
        for item in source.graph.values:
            if isinstance(item, VkTensor) and item.constant_id >= 0:
                axes = tuple(range(len(item.dims)))
                layout = TensorLayout(VK_SCALAR_TYPES[item.datatype], item.dims, axes)
                layouts.setdefault(source.graph.constants[item.constant_id].named_key, layout)
    others = {METADATA_KEY, *(info.key for info in model.metadata.objects.values())}
    others.update(debug_keys(model))
    weights = []
    for key in dict.fromkeys([*model.needed, *model.program.named_data]):
        if key in layouts or key not in others:
            blob = model.data.get(key)
            size = blob.size if blob else model.needed[key]
            weights.append(
                Weight(key, model.metadata.weights.get(key, []), layouts.get(key), size, blob)
            )
    return weights


def write_weights(path: Path, weights: Iterable[Weight], progress: Progress) -> list[Weight]:
    """Write a .ptd that holds each key once, and return what it holds."""
    unique: dict[str, Weight] = {}
    for weight in weights:
        first = unique.setdefault(weight.key, weight)
        if first is not weight and first.digest() != weight.digest():
            assert first.blob and weight.blob
            raise InputError(
                f"{first.blob.origin} and {weight.blob.origin} hold different data under the key "
                f"{weight.key!r}, so they cannot share a file"
            )
    with atomic_write(path) as file:
        write_ptd(file, _entries(list(unique.values()), progress))
    return list(unique.values())


def embed(model: Model, output: Path, progress: Progress) -> list[Weight]:
    model.require_data()
    model.check_constants()  # Or the new seal would vouch for old damage.
    weights = weights_of(model)
    with atomic_write(output) as file:
        rewrite_pte(file, model.program, _entries(weights, progress) + _top_level(model, []))
    return weights


def split(
    model: Model,
    output: Path,
    weights_path: Path,
    bases: Sequence[Path],
    shard_bytes: int | None,
    progress: Progress,
) -> tuple[list[Weight], list[Path]]:
    """Move the weights that no base holds into .ptd files. Returns both."""
    model.require_data()
    model.check_constants()
    held: set[tuple[str, str]] = set()
    weights = weights_of(model)
    keys = {weight.key for weight in weights}
    for base in bases:
        with open_weights(base) as theirs:
            held |= {(weight.key, weight.digest()) for weight in theirs if weight.key in keys}
    moved = [weight for weight in weights if not held or (weight.key, weight.digest()) not in held]
    shards = split_into_shards(weights_path, _entries(moved, progress), shard_bytes)
    paths = list(shards)
    everything = [os.path.realpath(path) for path in (output, *paths, *dict.fromkeys(bases))]
    if len(set(everything)) < len(everything):
        raise InputError(f"{output}, {weights_path} and each base must be different files")
    write_files(output, model.program, _top_level(model, [*paths, *bases]), shards)
    return moved, paths


def _top_level(model: Model, data_files: Sequence[Path]) -> list[Entry]:
    metadata = dataclasses.replace(model.metadata, data_files=[path.name for path in data_files])
    objects = [Entry.of(info.key, model.data[info.key]) for info in metadata.objects.values()]
    objects += [Entry.of(key, model.data[key]) for key in debug_keys(model)]
    return [*objects, Entry.of(METADATA_KEY, metadata.to_bytes())]


def _entries(weights: Sequence[Weight], progress: Progress) -> list[Entry]:
    total, done = sum(weight.size for weight in weights), 0

    def entry(weight: Weight) -> Entry:
        def write(file: BinaryIO) -> None:
            nonlocal done
            assert weight.blob
            for chunk in weight.blob.chunks():
                done += file.write(chunk)
                progress(done, total)

        return Entry(weight.key, weight.size, write, weight.layout)

    return [entry(weight) for weight in weights]


def compare(old: Sequence[Weight], new: Sequence[Weight]) -> list[tuple[str, Weight]]:
    """Each weight as "same", "changed" (new bytes under an old name), "added" or "removed"."""
    old_contents = {(weight.key, weight.digest()) for weight in old}
    old_names = {name for weight in old for name in weight.names or [weight.key]}
    new_names = {name for weight in new for name in (*weight.names, weight.key)}
    rows = []
    for weight in new:
        if (weight.key, weight.digest()) in old_contents:
            rows.append(("same", weight))
        else:
            known = old_names.intersection(weight.names or [weight.key])
            rows.append(("changed" if known else "added", weight))
    return rows + [("removed", w) for w in old if new_names.isdisjoint((*w.names, w.key))]
