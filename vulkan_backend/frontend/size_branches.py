"""The branches that a model's own code takes on sizes.

Tracing assumes that a dynamic size is at least 2, so `if x.shape[0] > 1` leaves no guard. Such a
branch is often a mere shortcut, and a size of 1 then runs rightly, so each one is tried.
"""

import copy
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.func import functional_call
from torch.utils import _pytree

from serialization.extras.metadata import InputInfo
from vulkan_backend.frontend.size_conditions import InputSizes, is_library

Branch = tuple[Any, Any]
"""The shape environment of the trace, and the condition that held."""


@contextmanager
def recorded_branches() -> Iterator[list[Branch]]:
    branches: list[Branch] = []
    decide = torch.SymBool.__bool__

    def record(condition: Any) -> bool:
        taken, node = bool(decide(condition)), condition.node
        if hasattr(node, "expr") and not is_library(sys._getframe(1).f_code.co_filename):
            branches.append((node.shape_env, node.expr if taken else ~node.expr))
        return taken

    # torch credits a guard to the nearest frame outside its own machinery, which must not be this.
    record.__code__ = record.__code__.replace(co_filename=decide.__code__.co_filename)
    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield branches


def branches_that_matter(
    model: Any, program: ExportedProgram, inputs: Sequence[InputInfo], branches: Sequence[Branch]
) -> Iterator[Any]:
    sizes = InputSizes(program)
    own = (env.replace(expr) for env, expr in branches if env is sizes.shape_env)
    for expr in dict.fromkeys(own):
        if not sizes.covers(expr) or sizes.always_holds(expr, inputs, least=1):
            continue
        values = _ones_that_break(expr, sizes) if sizes.always_holds(expr, inputs, 2) else None
        if values is None or not _agree(model, program, _examples(program, sizes, values)):
            yield expr


def _ones_that_break(expr: Any, sizes: InputSizes) -> dict[Any, Any] | None:
    """The examples' sizes, with as few of them set to 1 as make the condition false."""
    symbols = sorted(expr.free_symbols, key=str)
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            values = sizes.shape_env.backed_var_to_val | dict.fromkeys(ones, 1)
            if not expr.subs(values):
                return dict(values)
    return None


def _examples(program: ExportedProgram, sizes: InputSizes, values: Mapping[Any, Any]) -> Any:
    flat, spec = _pytree.tree_flatten(program.example_inputs)
    for (position, axis), expr in sizes.axes.items():
        flat[position] = flat[position].narrow(axis, 0, int(expr.subs(values)))
    random = torch.Generator().manual_seed(0)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        # Two different branches may well agree on zeros.
        if not tensor.is_floating_point():
            return tensor.detach()
        return tensor.detach() + torch.rand(tensor.shape, generator=random).to(tensor.dtype) / 8

    return _pytree.tree_map_only(torch.Tensor, varied, _pytree.tree_unflatten(flat, spec))


def _agree(model: torch.nn.Module, program: ExportedProgram, examples: Any) -> bool:
    def results(module: torch.nn.Module) -> list[Any]:
        # The call gets its own buffers and inputs, since it may write to them.
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        args, kwargs = copy.deepcopy(examples)
        with torch.random.fork_rng(devices=[]):
            outputs = functional_call(module, buffers, args, kwargs)
        return _pytree.tree_leaves((outputs, buffers, args, kwargs))

    try:
        traced = program.module(check_guards=False)
        traced.validate_inputs = False
        torch.testing.assert_close(
            results(traced), results(model), rtol=1e-4, atol=1e-5, equal_nan=True
        )
    except Exception:  # The model's own code may raise anything at this size.
        return False
    return True
