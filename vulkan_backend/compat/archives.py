"""What the names in a .pt2 archive stand for, as torch's loader resolves them."""

import operator

import sympy
import torch
from torch.utils._sympy import functions as size_functions


def operator_name(target: str) -> str | None:
    """`aten::add` for `torch.ops.aten.add.Tensor`, and None for what is no operator.

    Raises AttributeError if nothing is registered there.
    """
    found = operator.attrgetter(target.removeprefix("torch."))(torch)
    return found.name().partition(".")[0] if isinstance(found, torch._ops.OpOverload) else None


def is_size_class(name: str) -> bool:
    """Whether the name, in a size expression, is one of sympy's or torch's symbolic classes."""
    kind = getattr(size_functions, name, None) or getattr(sympy, name, None)
    return isinstance(kind, type) and issubclass(kind, sympy.Basic)
