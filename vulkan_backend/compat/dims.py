"""The `dynamic_shapes` of `torch.export`, by flat input and axis, and its check of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import Dim, _trace, dynamic_shapes
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, DimConstraints
from torch.utils._pytree import tree_leaves

from serialization.extras.conditions import Size


class Declared(NamedTuple):
    """One dynamic axis. Its size is `size(n)`, for an `n` from `low` to `high`."""

    root: str | None
    """The name of the Dim that gives `n`. A hint such as `Dim.DYNAMIC` has none."""
    low: int
    high: int | None
    size: Callable[[int], int] = int
    may_be_static: bool = False
    """Whether it is `Dim.AUTO`."""


def declared_axes(model: torch.nn.Module, inputs: Any, shapes: Any) -> dict[Size, Declared]:
    found: dict[Size, Declared] = {}

    def note(axis: Size, dim: Any) -> None:
        if isinstance(dim, dynamic_shapes._DimHint):
            if dim.type != dynamic_shapes._DimHintType.STATIC:
                is_auto = dim.type == dynamic_shapes._DimHintType.AUTO
                found[axis] = Declared(None, dim.min or 0, dim.max, may_be_static=is_auto)
        elif isinstance(dim, Dim) and dim.min != dim.max:
            root = getattr(dim, "root", dim)
            high = root.max if isinstance(root.max, int) else None
            found[axis] = Declared(root.__name__, root.min, high, getattr(dim, "fn", int))

    _map_axes(note, model, inputs, shapes)
    return found


def relaxed(model: torch.nn.Module, inputs: Any, shapes: Any, static: Mapping[Size, Any]) -> Any:
    """The same shapes with these axes static, and with no hint that fails if its size is fixed."""

    def relax(axis: Size, dim: Any) -> Any:
        if axis in static:
            return None
        is_strict = getattr(dim, "type", None) == dynamic_shapes._DimHintType.DYNAMIC
        return Dim.AUTO(min=dim.min, max=dim.max) if is_strict else dim

    return _map_axes(relax, model, inputs, shapes)


def _map_axes(
    function: Callable[[Size, Any], Any], model: torch.nn.Module, inputs: Any, shapes: Any
) -> Any:
    if hasattr(shapes, "dynamic_shapes"):  # A ShapesCollection, or AdditionalInputs.
        shapes = shapes.dynamic_shapes(model, *inputs)
    combined = dynamic_shapes._combine_args(model, *inputs)
    combined = combined if isinstance(shapes, dict) else type(shapes)(combined.values())
    positions = {id(leaf): at for at, leaf in enumerate(tree_leaves(inputs))}

    def visit(_: Any, value: Any, dims: Any) -> Any:
        if not torch.is_tensor(value) or not isinstance(dims, dict | list | tuple):
            return dims
        at = positions[id(value)]
        if isinstance(dims, dict):
            return {axis: function((at, axis), dim) for axis, dim in dims.items()}
        return [function((at, axis), dim) for axis, dim in enumerate(dims)]

    return dynamic_shapes._tree_map_with_path(visit, combined, shapes, tree_name="inputs")


@contextmanager
def unproven_guards_kept() -> Iterator[None]:
    """A guard that does not hold for all of a named Dim's sizes stays a guard, and is no error."""
    check = _trace.produce_guards_and_solve_constraints

    def lenient(**arguments: Any) -> None:
        try:
            check(**arguments)
        except ConstraintViolationError as error:
            # The other errors are about examples that contradict their Dims.
            if not str(error).startswith("Constraints violated"):
                raise

    with (
        mock.patch.object(_trace, "produce_guards_and_solve_constraints", lenient),
        mock.patch.object(DimConstraints, "solve"),  # It only words torch's advice.
    ):
        yield
