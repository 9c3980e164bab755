"""The names and bounds of a method's flat inputs and outputs, for the file's metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError
from serialization.extras.metadata import InputInfo, MethodInfo
from vulkan_backend.compat import sizes
from vulkan_backend.compat.pytree import leaf_paths
from vulkan_backend.frontend.optional_inputs import defaults_of
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs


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
        if guard := sizes.divisibility_guard(size):
            raise ExportError(
                f"axis {axis} of input '{name}' was traced only for {guard}, and other sizes could "
                "give wrong answers; declare it as a multiple, such as 4 * Dim('n', max=8)"
            )
        # Tracing assumes that each Dim is at least 2, so it gives `4 * Dim(min=1)` a lower bound
        # of 8. The declared bound is used instead, and a bound of 2 may stand for a lower one.
        if not sizes.is_static(size) and sizes.expression(size) in declared:
            low = min(low, int(declared[sizes.expression(size)].lower))
        lows.append(low if low > 2 or sizes.is_static(size) else 0)
        highs.append(high)
    return InputInfo(name, lows, highs)
