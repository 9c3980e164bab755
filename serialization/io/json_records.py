"""Build dataclasses from parsed JSON, which is not trusted."""

import dataclasses
import types
import typing
from functools import cache
from typing import Any

_field_types = cache(typing.get_type_hints)


def from_json(kind: Any, value: Any, where: str) -> Any:
    """Check parsed JSON against a type annotation, and build it. Unknown fields are ignored."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else from_json(args[0], value, where)
    is_record = dataclasses.is_dataclass(kind)
    expected = dict if is_record else origin or kind
    if type(value) is not expected:
        raise ValueError(f"{where} is {type(value).__name__}, not {expected.__name__}")
    if is_record:
        known = _field_types(kind)
        return kind(**{k: from_json(known[k], v, k) for k, v in value.items() if k in known})
    if origin is list:
        return [from_json(args[0], item, where) for item in value]
    if origin is dict:
        return {key: from_json(args[1], item, where) for key, item in value.items()}
    return value
