"""The branches that a model's own code takes on sizes.

Tracing assumes that a dynamic size is at least 2, so `if x.shape[0] > 1` leaves no guard. Such a
branch is often a mere shortcut, and a size of 1 then runs rightly, so each one is tried.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.func import functional_call

from serialization.extras.metadata import InputInfo
from vulkan_backend.compat import guards, programs, pytree
from vulkan_backend.frontend.size_conditions import InputSizes, is_library


def recorded_branches() -> AbstractContextManager[list[guards.Branch]]:
    """Collects the branches of the model's own code, while the model is traced inside it."""
    return guards.recorded_branches(is_ignored=is_library)


def branches_that_matter(
    model: Any, program: ExportedProgram, inputs: Sequence[InputInfo], branches: list[guards.Branch]
) -> Iterator[Any]:
    """The conditions of those branches that an allowed size could break, with other results."""
    sizes = InputSizes(program)
    if sizes.guards is None:
        return
    for expr in dict.fromkeys(sizes.guards.own_branches(branches)):
        if not sizes.covers(expr) or sizes.always_holds(expr, inputs, least=1):
            continue
        values = None
        if sizes.always_holds(expr, inputs, least=2):
            values = _ones_that_break(expr, sizes.guards.example_values)
        if values is None or not _agree(model, program, _examples(program, sizes, values)):
            yield expr


def _ones_that_break(expr: Any, examples: dict[Any, Any]) -> dict[Any, Any] | None:
    """The examples' sizes, with as few of them set to 1 as make the condition false."""
    symbols = sorted(expr.free_symbols, key=str)
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            values = examples | dict.fromkeys(ones, 1)
            if not expr.subs(values):
                return values
    return None


def _examples(program: ExportedProgram, sizes: InputSizes, values: Mapping[Any, Any]) -> Any:
    flat, spec = pytree.tree_flatten(program.example_inputs)
    for (position, axis), expr in sizes.axes.items():
        flat[position] = flat[position].narrow(axis, 0, int(expr.subs(values)))
    random = torch.Generator().manual_seed(0)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        # Two different branches may well agree on zeros.
        if not tensor.is_floating_point():
            return tensor.detach()
        return tensor.detach() + torch.rand(tensor.shape, generator=random).to(tensor.dtype) / 8

    return pytree.tree_map_only(torch.Tensor, varied, pytree.tree_unflatten(flat, spec))


def _agree(model: torch.nn.Module, program: ExportedProgram, examples: Any) -> bool:
    def results(module: torch.nn.Module) -> list[Any]:
        # The call gets its own buffers and inputs, since it may write to them.
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        args, kwargs = copy.deepcopy(examples)
        with torch.random.fork_rng(devices=[]):
            outputs = functional_call(module, buffers, args, kwargs)
        return pytree.tree_leaves((outputs, buffers, args, kwargs))

    try:
        traced = programs.unchecked_module(program)
        torch.testing.assert_close(
            results(traced), results(model), rtol=1e-4, atol=1e-5, equal_nan=True
        )
    except Exception:  # The model's own code may raise anything at this size.
        return False
    return True
