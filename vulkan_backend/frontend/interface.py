"""A method's flat inputs and outputs, for the metadata: names, bounds, and what may be omitted."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError, InputError
from serialization.extras.metadata import InputAxis, InputDefault, InputInfo, MethodInfo
from vulkan_backend.compat import pytree, sizes
from vulkan_backend.compat.pytree import leaf_paths
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs

# The mark holds only plain values, so that a .pt2 file keeps it without pickling a class.
_MARK = "_vkpte_optional"


def describe(program: ExportedProgram) -> MethodInfo:
    inputs = user_inputs(program)
    names = input_names(program)
    paths = leaf_paths(program.call_spec.out_spec)
    outputs = [
        "_".join(path) if path and not path[0].isdigit() else f"output_{index}"
        for index, path in enumerate(paths)
    ]
    traced = {name: nodes.example(n) for name, n in zip(names, inputs, strict=True)}
    defaults = defaults_of(program, traced)
    described = [
        replace(_input(name, example, program.range_constraints), default=defaults.get(name))
        for name, example in traced.items()
    ]
    return MethodInfo(described, _unique(outputs))


def refuse_multiples(program: ExportedProgram) -> None:
    """For a runtime that checks no conditions: a size that tracing took for a multiple."""
    for name, node in zip(input_names(program), user_inputs(program), strict=True):
        for axis, size in enumerate(getattr(nodes.example(node), "shape", ())):
            if guard := sizes.divisibility_guard(size):
                raise ExportError(
                    f"axis {axis} of input '{name}' was traced only for {guard}, and other sizes "
                    "could give wrong answers; declare it as a multiple, such as "
                    "4 * Dim('n', max=8)"
                )


def input_names(program: ExportedProgram) -> list[str]:
    given = program.module_call_graph[0].signature.forward_arg_names or []
    names = []
    for kind, first, *rest in leaf_paths(program.call_spec.in_spec):
        if kind == "0":
            first = given[int(first)] if int(first) < len(given) else f"input_{first}"
        names.append("_".join([first, *rest]))
    return _unique(names)


def _unique(names: list[str]) -> list[str]:
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _input(name: str, example: Any, declared: Mapping[Any, Any]) -> InputInfo:
    if isinstance(example, torch.SymInt):
        raise ExportError(f"input '{name}' is a dynamic integer; pass it as a tensor")
    if not isinstance(example, torch.Tensor):
        return InputInfo(name)
    lows, highs = [], []
    for axis, size in enumerate(example.shape):
        low, high = sizes.bounds(size)
        if high is None:
            raise ExportError(
                f"axis {axis} of input '{name}' is dynamic with no upper bound; give its Dim a max"
            )
        # Tracing assumes that each Dim is at least 2, so it gives `4 * Dim(min=1)` a lower bound
        # of 8. The declared bound is used instead, and a bound of 2 may stand for a lower one.
        if not sizes.is_static(size) and sizes.expression(size) in declared:
            low = min(low, int(declared[sizes.expression(size)].lower))
        lows.append(low if low > 2 or sizes.is_static(size) else 0)
        highs.append(high)
    return InputInfo(name, lows, highs)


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
