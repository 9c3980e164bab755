"""Nested arguments and results as flat lists, the way that torch.export flattens them."""

from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)

__all__ = [
    "leaf_paths",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_structure",
    "tree_unflatten",
]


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
