"""Give convolutions int8 weights, with a scale for each output channel."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from vulkan_backend.ir.constant import SMALL_BYTES
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, derived, is_constant
from vulkan_backend.quantise.blocks import Quantised, quantise

CONVOLUTION = "aten.convolution.default"
QUANTISED_CONVOLUTION = "vkpte.convolution_quantized.default"
"""It takes `scales` after its weight, which is [outputs, inputs of a group, kernel...] even if it
is transposed."""

_FLOAT_SHARE = 0.01
"""The smallest kernels stay float, up to this share of all weights. They save the least, and they
tend to come first, where an error costs the most."""


def quantise_convolutions(graph: IrGraph) -> dict[IrTensor, Quantised]:
    """Quantise each weight that only convolutions read. The keys have a row for each output.

    A batch norm scales whole outputs, which changes no code, so it is folded into the scales later.
    """
    users, chosen = graph.users(), {}
    weights = [value for value in users if isinstance(value, IrTensor) and is_constant(value)]
    spare = _FLOAT_SHARE * sum(weight.nbytes for weight in weights)
    for weight in sorted(weights, key=lambda weight: weight.nbytes):
        calls = convolutions_of(weight, users[weight]) if weight.dtype.is_floating_point else []
        if calls and weight.nbytes <= min(spare, SMALL_BYTES):
            spare -= weight.nbytes
        elif calls:
            matrix = as_matrix(weight, calls[0])
            chosen[matrix] = quantise(matrix, "int8", matrix.shape[1])
            use_codes(calls, chosen[matrix])
    return chosen


def convolutions_of(weight: IrTensor, users: Sequence[IrCall | None]) -> list[IrCall]:
    """The weight's users, if all are convolutions that agree on which part makes each output."""
    calls = [
        user
        for user in users
        if user is not None
        and user.name == CONVOLUTION
        and [name for name, arg in user.args.items() if arg is weight] == ["weight"]
    ]
    agree = len(set(map(_transposed_groups, calls))) == 1
    return calls if agree and weight.numel and len(calls) == len(users) else []


def as_matrix(values: IrTensor, call: IrCall) -> IrTensor:
    """A constant in the shape of the call's weight, with a row for each output."""
    outputs = call.output.shape[1]
    rows = partial(_output_rows, transposed_groups=_transposed_groups(call))
    return derived(rows, values, dtype=values.dtype, shape=(outputs, values.numel // outputs))


def use_codes(calls: Sequence[IrCall], weight: Quantised) -> None:
    """Rewrite the convolutions of one weight. `weight` is int8, with one group to a row."""
    (outputs, depth), kernel = weight.codes.shape, calls[0].args["weight"].shape[2:]
    shape = (outputs, depth // math.prod(kernel), *kernel)
    codes = IrTensor(torch.int8, shape, constant=weight.codes.constant)
    for call in calls:
        rest = {name: arg for name, arg in call.args.items() if name not in ("input", "weight")}
        call.name, call.evaluate = QUANTISED_CONVOLUTION, None
        call.args = {"input": call.args["input"], "weight": codes, "scales": weight.scales, **rest}


def with_rounded_rows(
    weight: torch.Tensor,
    transposed_groups: int | None,
    rounding: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The weight after `rounding`, which sees it as export does: a row for each output."""
    stored = rounding(_output_rows(weight, transposed_groups))
    if transposed_groups is None:
        return stored.reshape(weight.shape)
    grouped = stored.reshape(transposed_groups, weight.shape[1], -1, *weight.shape[2:])
    return grouped.transpose(1, 2).reshape(weight.shape)


def _transposed_groups(call: IrCall) -> int | None:
    return call.args["groups"] if call.args["transposed"] else None


def _output_rows(weight: torch.Tensor, transposed_groups: int | None) -> torch.Tensor:
    if transposed_groups is not None:  # The weight is [inputs, outputs of a group, kernel...].
        weight = weight.unflatten(0, (transposed_groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(1)
