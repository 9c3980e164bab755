"""Refuses an output that would take the place of weights that are still needed."""

import contextlib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from serialization import ByteRange, FormatError, InputError, VkpteError
from serialization.io.atomic import check_target
from serialization.model import Model
from serialization.named_data import promised_digest
from vkpte.files.weight_files import StoredWeight, open_weights

_KINDS = {b"ET": ".pte", b"FT": ".ptd"}


def check_kind(target: Path, kind: str | None) -> None:
    """Raise if `target` is a .pte or .ptd file, whatever its name, and not of this `kind`."""
    check_target(target)
    if not (target.is_file() and os.access(target, os.R_OK)):
        return
    with contextlib.closing(ByteRange.open(target)) as file:
        identifier = file.slice(0, min(file.size, 8)).read()[4:]
    found = _KINDS.get(identifier[:2]) if identifier[2:].isdigit() else None
    if found not in (None, kind):
        raise InputError(
            f"{target} is a {found} file, which this output would destroy; choose another name"
        )


def check_weights_kept(
    target: Path,
    content: Sequence[StoredWeight],
    sources: Iterable[Path],
    program: Path | None = None,
    moved: Collection[str] = (),
) -> None:
    """Raise if a .ptd of `content` at `target` would drop a weight that something still needs.

    Args:
        sources: the files that the command reads. Any weight in one of them may be the only copy.
        program: the .pte that is written along with it. Any other beside the target must still run.
        moved: keys that a source may lose, because the command replaces the program that uses them.
    """
    check_kind(target, ".ptd")
    if not (lost := _lost_keys(target, content)):
        return
    if is_among(target, sources) and (count := len(lost.difference(moved))):
        raise InputError(
            f"{target} is also read as an input, and this output would drop {count} of its "
            "weights; choose another name"
        )
    for neighbour in sorted(target.parent.glob("*.pte")):
        if not (program and replaces(program, neighbour)) and (
            name := _needed_from(target, lost, neighbour)
        ):
            raise InputError(
                f"{neighbour} needs {name} from {target}, and this output would drop it; "
                f"choose another name, or remove {target} first"
            )


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether the file exists and is one of the others, under any name."""
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def replaces(output: Path, path: Path) -> bool:
    """Whether `path` names the new file once `output` is written, which replaces a link itself."""
    return _entry(output) in (_entry(path), os.path.realpath(path))


def _entry(path: Path) -> str:
    return os.path.join(os.path.realpath(path.parent), path.name)


def _lost_keys(target: Path, content: Sequence[StoredWeight]) -> set[str]:
    if not target.is_file():
        return set()
    new = {weight.key: weight for weight in content}
    with contextlib.ExitStack() as stack:
        try:
            old = stack.enter_context(open_weights(target))
        except FormatError:  # No program can read a weight from it.
            return set()
        return {
            weight.key
            for weight in old
            if weight.key not in new
            or not (promised_digest(weight.key) or weight.digest == new[weight.key].digest)
        }


def _needed_from(target: Path, keys: Collection[str], program: Path) -> str | None:
    """The name of the first of these keys that the program reads from `target`."""
    # A neighbour that does not open has nothing to lose.
    with contextlib.suppress(VkpteError), Model(program, verify=False) as model:
        for key in model.needed:
            if key in keys and key in model.data and target.samefile(model.data[key].origin):
                return model.describe(key)
    return None
