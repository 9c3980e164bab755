"""The torch operators that export defines, for calls that must pass through a trace whole."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

_LIBRARY = Library("vkpte", "FRAGMENT")


def _marker(name: str, lists: str) -> Any:
    """An operator whose results look like its first list. Only the runtime gives it a meaning."""
    _LIBRARY.define(f"{name}({lists}) -> Tensor[]")
    _LIBRARY.define(f"{name}.out({lists}, *, Tensor(a!)[] out) -> ()")
    _LIBRARY.impl(name, lambda first, *_: [x.new_empty(x.shape) for x in first], "Meta")
    return getattr(torch.ops.vkpte, name).default


LOOP_START = _marker("loop_start", "Tensor[] values, Tensor[] operands")
LOOP_END = _marker("loop_end", "Tensor[] values, Tensor[] state, Tensor[] operands")


def _whole(schema: str, kernel: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"vkpte::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.vkpte, name).default


def _fft(real: Tensor, imaginary: Tensor, inverse: bool, power: float) -> tuple[Tensor, Tensor]:
    x = torch.complex(real, imaginary)
    y = (torch.fft.ifft(x, norm="forward") if inverse else torch.fft.fft(x)) / x.shape[-1] ** power
    return y.real.contiguous(), y.imag.contiguous()


def _recurrent(
    gates: Tensor,
    state: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    kind: str,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    states = gates.new_empty(len(gates), *state.shape)
    for step in reversed(range(len(gates))) if reverse else range(len(gates)):
        own = torch.nn.functional.linear(state, weight, bias)
        both = gates[step] + own
        if kind == "lstm":
            entering, kept, new, leaving = both.chunk(4, -1)
            cell = kept.sigmoid() * cell + entering.sigmoid() * new.tanh()
            state = leaving.sigmoid() * cell.tanh()
        elif kind == "gru":
            reset, kept, _ = both.sigmoid().chunk(3, -1)
            new = (gates[step].chunk(3, -1)[2] + reset * own.chunk(3, -1)[2]).tanh()
            state = new + kept * (state - new)
        else:
            state = both.tanh() if kind == "tanh" else both.relu()
        state = states[step] = state if projection is None else state @ projection.T
    return states, cell.clone(memory_format=torch.contiguous_format)


FFT = _whole(
    "fft(Tensor real, Tensor imaginary, bool inverse, float power) -> (Tensor, Tensor)",
    _fft,
    lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
RECURRENT = _whole(
    "recurrent(Tensor gates, Tensor state, Tensor cell, Tensor weight, Tensor? bias, "
    "Tensor? projection, str kind, bool reverse) -> (Tensor, Tensor)",
    _recurrent,
    lambda x, state, cell, *_: (x.new_empty(x.shape[0], *state.shape), x.new_empty(cell.shape)),
)


def _row_major(function: Any) -> Any:
    return lambda *matrices: tuple(each.contiguous() for each in function(*matrices))


def _like_with_info(*matrices: Tensor) -> tuple[Tensor, Tensor]:
    last = matrices[-1]
    return last.new_empty(last.shape), last.new_empty(last.shape[:1], dtype=torch.int32)


SOLVE = _whole(
    "solve(Tensor matrices, Tensor sides) -> (Tensor, Tensor)",
    _row_major(torch.linalg.solve_ex),
    _like_with_info,
)
CHOLESKY = _whole(
    "cholesky(Tensor matrices) -> (Tensor, Tensor)",
    _row_major(torch.linalg.cholesky_ex),
    _like_with_info,
)


def _check(condition: Tensor, message: str) -> Tensor:
    if not condition.all():
        raise RuntimeError(message)
    return torch.zeros_like(condition)


CHECK = _whole(
    "check(Tensor condition, str message) -> Tensor", _check, lambda x, _: x.new_empty(x.shape)
)
"""Fails unless every element is true. Nothing reads its result."""

_LIBRARY.define("check_number(Scalar condition, str message, str layer) -> Tensor")
_LIBRARY.impl(
    "check_number",
    lambda condition, message, _: _check(torch.tensor(bool(condition)), message),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    "vkpte::check_number", lambda *_: torch.empty((), dtype=torch.bool), lib=_LIBRARY
)
CHECK_NUMBER = torch.ops.vkpte.check_number.default
"""The same for a condition that the host has computed."""


@functools.cache
def define_out_variant(op: Any) -> Library:
    """A .pte calls only these. It needs no kernel, since the runtime calls the user's function."""
    schema, count = op._schema, len(op._schema.returns)
    namespace, name = schema.name.split("::")
    parameters = str(schema).partition("(")[2].rpartition(") ->")[0]
    has_star = any(argument.kwarg_only for argument in schema.arguments)
    kinds = [f"Tensor({chr(ord('a') + at)}!)" for at in range(count)]
    outs = [f"{kind} out{at if count > 1 else ''}" for at, kind in enumerate(kinds)]
    every = ", ".join(filter(None, [parameters, "" if has_star else "*", *outs]))
    library, overload = Library(namespace, "FRAGMENT"), f"{schema.overload_name}_out".lstrip("_")
    returns = kinds[0] if count == 1 else f"({', '.join(kinds)})"
    library.define(f"{name}.{overload}({every}) -> {returns}")
    return library  # The definition lasts as long as this does.


def overloads_of(given: Any) -> list[Any]:
    """Of an overload, of all those under one name, or of what `torch.library.custom_op` gives."""
    op = getattr(given, "_opoverload", given)
    if isinstance(op, torch._ops.OpOverloadPacket):
        found = [getattr(op, name) for name in op.overloads()]
        # Some overloads, such as `lgamma.int`, exist only for TorchScript.
        real = [each for each in found if torch._C._dispatch_has_kernel(each.name())]
        return [each for each in real if not each._schema.is_mutable]
    return [op] if isinstance(op, torch._ops.OpOverload) else []


for _op in CHECK, CHECK_NUMBER:
    define_out_variant(torch.fx.node.has_side_effect(_op))
