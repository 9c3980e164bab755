"""What every attention kernel takes; attention_rows.glsl says what each term means.

`result`, `query` and `bias` are [batch..., group, length, columns]. The heads of a group share
`key` and `value`, which are [batch..., keys, columns]. `first`, `last` and `sink` are [batch...,
group, length].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from runtime_shim.compiler.kernels.elementwise import copy_of
from runtime_shim.compiler.kernels.splitting import Cut, Operands, in_fours, shared_cuts
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.compiler.tensor import (
    ADDRESSES,
    I32,
    Axis,
    Scratch,
    SplatOrIota,
    Tensor,
    dense_strides,
    merged_axes,
)
from serialization.plan.packing import Encoding

SHARED = ("key", "value")
MODIFIERS = ("bias", "first", "last", "sink")


class Scoring(NamedTuple):
    scale: float
    cap: float = 0.0
    """Scores become cap * tanh(score / cap), unless it is zero."""
    unseen: float = 0.0
    """The result of a row that sees no key."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self._asdict(), "CAPPED": self.cap != 0}


def with_rows(operands: Operands) -> Operands:
    """With `rows` as the first operand, so that `split` counts them. It takes no memory."""
    shape = operands["result"].shape[:-1]
    return {"rows": Tensor(ADDRESSES, I32, shape, dense_strides(shape)), **operands}


def row_cuts(operands: Operands) -> list[Cut]:
    rank = operands["result"].rank - 1
    by_row = [name for name in operands if name not in SHARED]
    return shared_cuts(list(operands), rank - 2) + shared_cuts(by_row, rank)[-2:]


def row_axes(operands: Operands) -> Sequence[Axis]:
    """The two lists of axes that the shaders take."""
    rows = operands["result"].shape[:-1]
    strides = []
    for name in ("result", "query", *SHARED, *MODIFIERS):
        own = operands[name].strides if name in operands else (0,) * len(rows)
        strides.append((*own[: len(rows) - 2], 0, 0) if name in SHARED else own[: len(rows)])
    return in_fours(merged_axes(rows, strides) or [(1, (0,) * len(strides))])


def with_keys(operands: Operands, start: int, count: int) -> Operands:
    axes = {"key": -2, "value": -2, "bias": -1}
    return {n: t.narrow(axes[n], start, count) if n in axes else t for n, t in operands.items()}


def seen_keys(operands: Operands, keys: int) -> tuple[int, int]:
    """The start and the count of the keys that any row may see, as far as planning can tell."""
    first, last = (operands.get(name) for name in ("first", "last"))
    start = first.span()[0] if first and first.storage.encoding == Encoding.IOTA else 0
    end = last.span()[1] if last and last.storage.encoding == Encoding.IOTA else keys
    start = sym_min(sym_max(start, 0), keys - 1)
    return start, sym_max(sym_min(end, keys) - start, 1)


def within_bindings(planner: Planner, operands: Operands) -> Operands:
    """Activations can share a binding, so a device with few gets copies of the smallest others."""
    room = planner.limits.max_bindings - 1 - planner.call.checks_halves
    own = {n: t for n, t in operands.items() if not isinstance(t.storage, Scratch | SplatOrIota)}
    stored = {name: _without_repeats(tensor) for name, tensor in own.items()}
    copied = sorted(own, key=lambda name: -stored[name].count)[room:]
    copies = {name: copy_of(planner, stored[name]).expand(own[name].shape) for name in copied}
    return {**operands, **copies}


def _without_repeats(x: Tensor) -> Tensor:
    return x.view([n if step else 1 for n, step in zip(x.shape, x.strides, strict=True)], x.strides)
