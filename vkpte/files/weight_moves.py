"""Moves weights between .pte and .ptd files. Each blob is checked against its key on the way."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from serialization import InputError
from serialization.debug_info import debug_keys
from serialization.extras.metadata import METADATA_KEY
from serialization.io.atomic import atomic_write
from serialization.model import Model
from serialization.named_data import PLAN_SUFFIX, promised_digest
from serialization.pte.file_set import split_into_shards, write_files
from serialization.pte.ptd import write_ptd
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from vkpte.files.overwriting import check_kind, check_weights_kept, replaces
from vkpte.files.weight_files import StoredWeight, open_weights, weights_of

Progress = Callable[[int, int], None]


def write_weights(
    path: Path,
    weights: Iterable[StoredWeight],
    sources: Iterable[Path],
    progress: Progress,
    close_sources: Callable[[], object],
) -> list[StoredWeight]:
    """Write a .ptd that holds each key once, and return what it holds."""
    unique: dict[str, StoredWeight] = {}
    for weight in weights:
        first = unique.setdefault(weight.key, weight)
        if first is not weight and first.digest != weight.digest:
            assert first.blob and weight.blob
            raise InputError(
                f"{first.blob.origin} and {weight.blob.origin} hold different data under the key "
                f"{weight.key!r}, so they cannot share a file"
            )
    content = list(unique.values())
    check_weights_kept(path, content, sources)
    with atomic_write(path, close_sources) as file:
        write_ptd(file, _entries(content, progress))
    return content


def embed(model: Model, output: Path, progress: Progress) -> list[StoredWeight]:
    weights = _weights_to_rewrite(model, output)
    with atomic_write(output, model.close) as file:
        named = _plans(model) + _entries(weights, progress) + _top_level(model, [])
        rewrite_pte(file, model.program, named)
    return weights


def split(
    model: Model,
    output: Path,
    weights_path: Path,
    bases: Sequence[Path],
    shard_bytes: int | None,
    progress: Progress,
) -> tuple[list[StoredWeight], list[Path]]:
    """Move the weights that no base holds into .ptd files. Returns both."""
    weights = {weight.key: weight for weight in _weights_to_rewrite(model, output)}
    held: set[str] = set()
    for base in bases:
        with open_weights(base) as theirs:
            held |= {w.key for w in theirs if w.key in weights and _serves(w, weights[w.key])}
    moved = [weight for key, weight in weights.items() if key not in held]
    shards = split_into_shards(weights_path, _entries(moved, progress), shard_bytes)
    paths = list(shards)
    everything = [os.path.realpath(path) for path in (output, *paths, *dict.fromkeys(bases))]
    if len(set(everything)) < len(everything):
        raise InputError(f"{output}, {weights_path} and each base must be different files")
    sources = [Path(item.file.origin) for item in model.data_files]
    in_place = replaces(output, Path(model.origin))
    for path, entries in shards.items():
        content = [weights[entry.key] for entry in entries]
        check_weights_kept(path, content, sources, output, weights if in_place else ())
    named = _plans(model) + _top_level(model, [*paths, *bases])
    write_files(output, model.program, named, shards, model.close)
    return moved, paths


def _weights_to_rewrite(model: Model, output: Path) -> list[StoredWeight]:
    check_kind(output, ".pte")
    model.require_data()
    model.check_constants()  # Otherwise the new seal would cover old damage.
    return weights_of(model)


def _serves(theirs: StoredWeight, ours: StoredWeight) -> bool:
    """Whether a base's blob, which is checked here, has the bytes that our key stands for."""
    return theirs.digest == (promised_digest(ours.key) or ours.digest)


def _plans(model: Model) -> list[Entry]:
    """An embedded plan stays the first key of its .pte. It finds weights wherever they move."""
    named = model.program.named_data
    return [Entry.of(key, blob) for key, blob in named.items() if key.endswith(PLAN_SUFFIX)]


def _top_level(model: Model, data_files: Sequence[Path]) -> list[Entry]:
    metadata = dataclasses.replace(model.metadata, data_files=[path.name for path in data_files])
    names = {info.key: [name] for name, info in metadata.objects.items()}
    others = [
        StoredWeight(key, names.get(key, []), None, model.data[key].size, model.data[key])
        for key in (*names, *debug_keys(model))
    ]
    return [*_entries(others, lambda *_: None), Entry.of(METADATA_KEY, metadata.to_bytes())]


def _entries(weights: Sequence[StoredWeight], progress: Progress) -> list[Entry]:
    total, done = sum(weight.size for weight in weights), 0

    def entry(weight: StoredWeight) -> Entry:
        def write(file: BinaryIO) -> None:
            nonlocal done
            assert weight.blob
            digest = hashlib.sha256()
            for chunk in weight.blob.chunks():
                digest.update(chunk)
                done += file.write(chunk)
                progress(done, total)
            weight.check(digest.hexdigest())

        return Entry(weight.key, weight.size, write, weight.layout)

    return [entry(weight) for weight in weights]
