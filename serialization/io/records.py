"""The base of every versioned JSON record. What it parses is not trusted."""

import dataclasses
import json
from typing import Any, ClassVar, TypeVar

import msgspec

from serialization.errors import FormatError, UnsupportedError

_Kind = TypeVar("_Kind", bound="JsonRecord")


@dataclasses.dataclass
class JsonRecord:
    """Adding a field with a default keeps the version, and changing a field's meaning raises it."""

    VERSION: ClassVar[int] = 1
    OLDEST_VERSION: ClassVar[int] = 0
    NOUN: ClassVar[str]
    """What error messages call it."""

    def content(self) -> dict[str, Any]:
        return {"version": self.VERSION, **dataclasses.asdict(self)}

    def validate(self) -> None:
        """Raises ValueError if fields of the right types still make no sense."""

    def to_bytes(self) -> bytes:
        # msgspec's own JSON has no infinity and no NaN, which an input or its default may be.
        return json.dumps(self.content(), separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls: type[_Kind], data: bytes, origin: str = "<bytes>") -> _Kind:
        try:
            content = from_json(dict[str, Any], json.loads(data), "it")
            version = from_json(int, content.get("version"), "its version")
            if not cls.OLDEST_VERSION <= version <= cls.VERSION:
                remedy = "upgrade vkpte" if version > cls.VERSION else "make it with this vkpte"
                raise UnsupportedError(
                    f"{origin}: its {cls.NOUN} has version {version}, and this vkpte has version "
                    f"{cls.VERSION}; {remedy}"
                )
            record: _Kind = from_json(cls, content, "it")
            record.validate()
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"{origin}: damaged {cls.NOUN}: {error}") from None
        return record


def from_json(kind: Any, value: Any, where: str) -> Any:
    """Build parsed JSON as the type `kind`, or raise ValueError. Unknown fields are ignored."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{where} is malformed: {error}") from None
