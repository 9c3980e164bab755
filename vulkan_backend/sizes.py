"""Bounds of symbolic sizes."""

from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


def bounds(size: Any) -> tuple[int, int | None]:
    """The least and the greatest value of an int or a SymInt; None if it has no greatest."""
    if isinstance(size, int):
        return size, size
    span = size.node.shape_env.bound_sympy(size.node.expr)
    return _finite(span.lower) or 0, _finite(span.upper)


def is_static(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def depends_on_data(size: Any) -> bool:
    return not isinstance(size, int) and bool(free_unbacked_symbols(size))


def _finite(bound: Any) -> int | None:
    return int(bound) if bound.is_Integer else None
