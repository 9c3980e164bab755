"""Inputs that a caller may omit: how an example is marked, and what the file records of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError, InputError
from serialization.extras.metadata import InputAxis, InputDefault
from vulkan_backend.compat import pytree, sizes

# The mark holds only plain values, so that a .pt2 file keeps it without pickling a class.
_MARK = "_vkpte_optional"


def optional(example: torch.Tensor, fill: float, *, like: str | None = None) -> torch.Tensor:
    """A copy of an example input, marked so that callers of the file may omit it.

    Optional inputs come after all the others.

    Args:
        fill: the value of every element when the input is omitted.
        like: the input whose sizes its dynamic axes then take, axis for axis. By default each
            takes the size of an axis that shares its Dim.
    """
    if not isinstance(example, torch.Tensor):
        raise InputError(f"only a tensor can be optional, not a {type(example).__name__}")
    if not (isinstance(fill, int | float) and math.isfinite(fill) and _holds(example.dtype, fill)):
        raise InputError(f"fill is {fill!r}; give a finite number that {example.dtype} can hold")
    marked = example.detach().clone()
    setattr(marked, _MARK, (float(fill), like))
    return marked


def is_optional(example: Any) -> bool:
    return hasattr(example, _MARK)


def _holds(dtype: torch.dtype, fill: float) -> bool:
    stored = torch.tensor(float(fill), dtype=torch.float64).to(dtype)
    return bool(stored.isfinite()) if dtype.is_floating_point else stored.item() == fill


def defaults_of(program: ExportedProgram, traced: Mapping[str, Any]) -> dict[str, InputDefault]:
    """`traced` holds the flat inputs by name, with their symbolic sizes."""
    examples = pytree.tree_leaves(program.example_inputs or ())
    if not any(map(is_optional, examples)):
        return {}
    required: dict[str, Any] = {}
    defaults: dict[str, InputDefault] = {}
    for (name, value), example in zip(traced.items(), examples, strict=True):
        if is_optional(example):
            fill, like = getattr(example, _MARK)
            defaults[name] = InputDefault(fill, list(_axes(name, value.shape, like, required)))
        elif defaults:
            raise InputError(
                f"the required input '{name}' follows the optional input '{next(iter(defaults))}'; "
                "put the optional inputs last"
            )
        else:
            required[name] = value
    return defaults


def _axes(
    name: str, shape: Sequence[Any], like: str | None, required: Mapping[str, Any]
) -> Iterator[InputAxis | None]:
    if like is not None and like not in required:
        raise InputError(f"input '{name}' is like {like!r}, which is none of {list(required)}")
    dynamic = [
        (InputAxis(other, axis), size)
        for other, value in required.items()
        for axis, size in enumerate(getattr(value, "shape", ()))
        if not sizes.is_static(size)
    ]
    for axis, size in enumerate(shape):
        if sizes.is_static(size):
            yield None
            continue
        sources = [
            source
            for source, theirs in dynamic
            if (source == InputAxis(like, axis) if like else sizes.are_same(theirs, size))
        ]
        if not sources:
            raise ExportError(
                f"axis {axis} of the optional input '{name}' is dynamic, and no required input "
                "gives its size; let it share a Dim with one, or name one with like="
            )
        yield sources[0]
