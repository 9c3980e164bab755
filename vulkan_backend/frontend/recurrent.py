"""Traces each direction of a recurrent layer as a product and one call, whatever its length.

torch would unroll the steps, which fixes their number.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vulkan_backend.compat import own_operators, programs

aten = torch.ops.aten

_KINDS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}


@contextmanager
def kept_recurrent() -> Iterator[None]:
    """While a module is traced."""
    with ExitStack() as stack:
        for name, kind in _KINDS.items():
            stack.enter_context(programs.replacing_kernel(name, partial(_or_torchs, kind)))
        yield


def _or_torchs(kind: str, original: Any, *args: Any) -> Any:
    result = (
        _layers(kind, *args) if isinstance(args[3], bool) else NotImplemented
    )  # Or it is packed.
    return original(*args) if result is NotImplemented else result


def _layers(
    kind: str,
    x: Tensor,
    initial: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if (train and dropout) or not x.is_floating_point():
        return NotImplemented
    states, cells = initial if kind == "lstm" else (initial, initial)
    each = len(weights) // (layers * (1 + bidirectional))
    x = x.transpose(0, 1) if batch_first else x
    ends: list[tuple[Tensor, Tensor]] = []
    for _ in range(layers):
        sides = []
        for reverse in (False, True)[: 1 + bidirectional]:
            at = len(ends)
            from_input, weight, *rest = weights[at * each : (at + 1) * each]
            biases = rest[:2] if has_biases else (None, None)
            projection = rest[-1] if each % 2 else None
            gates = functional.linear(x, from_input, biases[0])
            given = gates, states[at], cells[at], weight, biases[1], projection
            steps, cell = own_operators.RECURRENT(*given, kind, reverse)
            sides.append(steps)
            ends.append((steps[0 if reverse else -1], cell))
        x = torch.cat(sides, -1) if bidirectional else sides[0]
    last = [torch.stack(parts) for parts in zip(*ends, strict=True)]
    return x.transpose(0, 1) if batch_first else x, *last[: 1 + (kind == "lstm")]


RULES = {getattr(aten, name).input: partial(_layers, kind) for name, kind in _KINDS.items()}
"""Decompositions that keep the layers whole in a program that its user has already traced."""
