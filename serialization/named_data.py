"""One lookup for the named blobs of a .pte and its .ptd files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from serialization.errors import MissingDataError
from serialization.io.byte_range import ByteRange

PLAN_SUFFIX = ".vkpte-plan"
"""Follows the SHA256 in the key of an embedded plan, which only the C player reads."""

_DIGEST = re.compile("[0-9a-f]{64}")


def is_digest(key: str) -> bool:
    """Whether the key claims to be its blob's SHA256."""
    return _DIGEST.fullmatch(key) is not None


def promised_digest(key: str) -> str | None:
    """The SHA256 that a key promises. A dot and a layout follow it if one blob has several."""
    digest = key.partition(".")[0]
    return digest if is_digest(digest) else None


class NamedDataMap(Mapping[str, ByteRange]):
    """Key to unread bytes. Where several files have a key, the first one added serves it."""

    def __init__(self, *sources: Mapping[str, ByteRange]) -> None:
        self._ranges: dict[str, ByteRange] = {}
        for source in sources:
            self.add(source)

    def add(self, source: Mapping[str, ByteRange]) -> None:
        for key, blob in source.items():
            self._ranges.setdefault(key, blob)

    def __getitem__(self, key: str) -> ByteRange:
        if key not in self._ranges:
            origins = ", ".join(dict.fromkeys(blob.origin for blob in self._ranges.values()))
            raise MissingDataError(
                f"no data named {key!r} in {origins or 'the program'}; "
                "give the .ptd file that holds it"
            )
        return self._ranges[key]

    # Mapping's own versions of the next two expect KeyError.
    def __contains__(self, key: object) -> bool:
        return key in self._ranges

    def get(self, key: str, default: Any = None) -> Any:
        return self._ranges.get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)
