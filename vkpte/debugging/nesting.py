"""Arguments that are lists or dicts of tensors, which a file takes one tensor at a time."""

from collections.abc import Mapping
from typing import Any


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, Mapping | tuple | list):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value
    return [leaf for item in items for leaf in leaves(item)]


def is_nested(inputs: Any) -> bool:
    """Whether an argument is a list or dict of tensors. A list of plain numbers is one array."""
    if not isinstance(inputs, Mapping | tuple | list):
        return False
    items = inputs.values() if isinstance(inputs, Mapping) else inputs
    nests = (item for item in items if isinstance(item, Mapping | tuple | list))
    return any(hasattr(leaf, "shape") for nest in nests for leaf in leaves(nest))
