"""Write a .pte and its .ptd files, so that a failed or killed write spoils no earlier set."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from serialization.errors import FileError
from serialization.io.atomic import AtomicGroup
from serialization.pte import PteFile
from serialization.pte.ptd import shard, write_ptd
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry


def split_into_shards(
    path: Path, entries: list[Entry], limit: int | None
) -> dict[Path, list[Entry]]:
    shards = shard(entries, limit)
    if len(shards) == 1:
        return {path: entries}
    return {
        path.with_stem(f"{path.stem}-{number:05}-of-{len(shards):05}"): part
        for number, part in enumerate(shards, 1)
    }


def write_files(
    path: Path,
    program: PteFile,
    embedded: list[Entry],
    data_files: Mapping[Path, list[Entry]],
    close_sources: Callable[[], object] | None = None,
) -> None:
    """`embedded` takes the place of the program's own named data."""
    with replacing(path, data_files, close_sources) as group:
        for data_path, entries in data_files.items():
            with group.write(data_path) as file:
                write_ptd(file, entries)
        with group.write(path) as file:
            rewrite_pte(file, program, embedded)


@contextlib.contextmanager
def replacing(
    path: Path, data_paths: Collection[Path], close_sources: Callable[[], object] | None = None
) -> Iterator[AtomicGroup]:
    """A group to give these .ptd files to, and then the .pte."""
    with AtomicGroup(close_sources) as group:
        yield group
        # Several files cannot be replaced in one step. Until the new .pte is in place, the old
        # one finds its weights by key in these spares, as in any .ptd beside it.
        for data_path in filter(Path.exists, data_paths if path.exists() else ()):
            _keep_spare(data_path)
    for data_path in data_paths:
        _remove_spares(data_path)


def _remove_spares(data_path: Path) -> None:
    """Remove a .ptd's spares, including those that a killed process left behind."""
    pattern = f"{glob.escape(data_path.stem)}.replaced-{'[0-9a-f]' * 8}.ptd"
    for spare in data_path.parent.glob(pattern):
        with contextlib.suppress(OSError):
            spare.unlink()


def _keep_spare(path: Path) -> None:
    spare = path.with_name(f"{path.stem}.replaced-{secrets.token_hex(4)}.ptd")
    try:
        os.link(path, spare)
    except (OSError, AttributeError):  # Python on Android has no `link`.
        try:
            shutil.copy(path, spare)
        except OSError as error:
            spare.unlink(missing_ok=True)
            raise FileError(f"{spare}: cannot write: {error.strerror}") from None
