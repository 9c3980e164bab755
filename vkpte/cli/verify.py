"""`vkpte verify`."""

import contextlib
from collections.abc import Callable, Sequence

from serialization import ByteRange, IntegrityError
from serialization.debug_info import DEBUG_KEY
from serialization.extras.metadata import METADATA_KEY
from serialization.model import Model
from serialization.named_data import promised_digest
from serialization.pte.ptd import is_ptd, read_ptd
from vkpte.cli.options import Data, Json, PteOrPtd
from vkpte.output import print_json, print_table, progress, say, size_text


def verify(
    file: PteOrPtd,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Check the file against its digest, and each blob against its key. Needs no device."""
    with contextlib.ExitStack() as stack:
        describe: Callable[[str], str] = repr
        if is_ptd(file):
            ptd = read_ptd(stack.enter_context(contextlib.closing(ByteRange.open(file))))
            blobs, unnamed, sealed = ptd.named_data, 0, None
        else:
            model = stack.enter_context(Model(file, data or ()))
            model.require_data()
            own = METADATA_KEY, DEBUG_KEY
            keys = [key for key in (*model.needed, *model.program.named_data) if key not in own]
            blobs, describe = {key: model.data[key] for key in keys}, model.describe
            model.check_constants()
            unnamed, sealed = 0 if model.sealed else _unnamed_bytes(model), model.sealed
        checkable = [(key, blob) for key, blob in blobs.items() if promised_digest(key)]
        damaged = [
            {"key": key, "name": describe(key), "file": blobs[key].origin}
            for key in _damaged(checkable)
        ]
    good = len(checkable) - len(damaged)
    unchecked = [key for key in blobs if not promised_digest(key)]
    if as_json:
        print_json(
            {
                "file": str(file),
                "ok": not damaged,
                "sealed": sealed,
                "verified": good,
                "damaged": damaged,
                "unverified_keys": unchecked,
                "unverified_constant_bytes": unnamed,
            }
        )
    else:
        total = size_text(sum(blob.size for _, blob in checkable))
        say(f"{file}: {good} of {len(checkable)} keys match their SHA256 ({total})")
        if sealed:
            say("The program, its graphs and its metadata match the file's digest")
        elif sealed is not None:
            say("Unverified: the program and its graphs, since the file has no digest")
        if unchecked:
            say(f"Unverified: {len(unchecked)} keys that are not digests, such as {unchecked[0]!r}")
        if unnamed:
            say(f"Unverified: {size_text(unnamed)} of constants that have no key")
        if damaged:
            print_table(["Damaged", "File"], [(item["name"], item["file"]) for item in damaged])
    if damaged:
        more = f", nor do {len(damaged) - 1} more" if len(damaged) > 1 else ""
        raise IntegrityError(
            f"{damaged[0]['file']}: {damaged[0]['name']} does not match its SHA256{more}; "
            "fetch or export the file again"
        )


def _damaged(blobs: Sequence[tuple[str, ByteRange]]) -> list[str]:
    total, done, keys = sum(blob.size for _, blob in blobs), 0, []
    with progress("Verifying", in_bytes=True) as advance:
        for key, blob in blobs:
            if blob.sha256() != promised_digest(key):
                keys.append(key)
            done += blob.size
            advance(done, total)
    return keys


def _unnamed_bytes(model: Model) -> int:
    values = (value for method in model.program.methods.values() for value in method.values)
    ranges = {getattr(value, "data", None) for value in values}
    ranges |= {source.inline for source in model.graphs.values()}
    return sum(blob.size for blob in ranges if blob)
