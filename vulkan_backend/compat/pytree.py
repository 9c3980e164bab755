"""Nested arguments and results as flat lists, the way that torch.export flattens them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils import _pytree
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)

__all__ = [
    "as_node",
    "leaf_paths",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_structure",
    "tree_unflatten",
]


@contextmanager
def as_node(kind: type) -> Iterator[None]:
    """Inside, a dataclass is flattened by its fields. Its owner may register it later."""
    if kind in _pytree.SUPPORTED_NODES:
        yield
        return
    _pytree.register_dataclass(kind, serialized_type_name=f"{kind.__qualname__}.{id(kind)}")
    try:
        yield
    finally:
        _pytree._deregister_pytree_node(kind)


def leaf_paths(spec: TreeSpec) -> list[list[str]]:
    """The keys that lead to each leaf."""
    if spec.is_leaf():
        return [[]]
    children = spec.children()
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its present fields, then its absent ones.
    if not isinstance(keys, list | tuple) or len(keys) != len(children):
        keys = getattr(spec.type, "__match_args__", None) or range(len(children))
    return [
        [str(key), *path]
        for key, child in zip(keys, children, strict=False)
        for path in leaf_paths(child)
    ]
