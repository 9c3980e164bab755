"""Fold an inference batch norm into the convolution or linear before it."""

from functools import partial
from typing import Any

import torch

from vulkan_backend.ir.constant import SMALL_BYTES, Constant
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, derived, is_constant
from vulkan_backend.quantise.convolutions import QUANTISED_CONVOLUTION

_NORM = "aten._native_batch_norm_legit_no_training.default"
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def fold_batch_norm(graph: IrGraph) -> None:
    producers, users = graph.producers(), graph.users()
    folded = set()
    for norm in graph.calls:
        layer = producers.get(norm.args["input"]) if norm.name == _NORM else None
        if layer is None or not _can_absorb(layer) or users[layer.output] != [norm]:
            continue
        weight = layer.args[_scaled(layer)]
        if len(users[weight]) > 1 and weight.nbytes > SMALL_BYTES:
            continue
        if any(users[extra] for extra in norm.outputs[1:]):
            continue
        if all(_constant_or_absent(norm.args[name]) for name in _STATISTICS):
            _absorb(layer, norm)
            folded.add(norm)
    graph.calls = [call for call in graph.calls if call not in folded]


def _constant_or_absent(arg: Any) -> bool:
    return arg is None or is_constant(arg)


def _scaled(layer: IrCall) -> str:
    """The argument that takes the norm's scale."""
    return "scales" if layer.name == QUANTISED_CONVOLUTION else "weight"


def _can_absorb(layer: IrCall) -> bool:
    if layer.name == QUANTISED_CONVOLUTION:
        return _constant_or_absent(layer.args["bias"])
    # A linear's features are the norm's channels only at rank 2.
    flat_linear = layer.name == "aten.linear.default" and len(layer.output.shape) == 2
    if not flat_linear and layer.name != "aten.convolution.default":
        return False
    weight, bias = layer.args["weight"], layer.args["bias"]
    # Scaling a 16-bit weight would round it a second time.
    exact = weight.dtype in (torch.float32, torch.float64)
    return exact and len(weight.shape) > 1 and is_constant(weight) and _constant_or_absent(bias)


def _absorb(layer: IrCall, norm: IrCall) -> None:
    def load(tensor: Any, default: float) -> Any:
        return default if tensor is None else tensor.constant.load().double()

    args, name = norm.args, _scaled(layer)
    weight = layer.args[name]
    scale = load(args["weight"], 1) / torch.sqrt(load(args["running_var"], 1) + args["eps"])
    centred = load(layer.args["bias"], 0) - load(args["running_mean"], 0)
    shift = (centred * scale + load(args["bias"], 0)).to(weight.dtype)

    groups = layer.args["groups"] if name == "weight" and layer.args.get("transposed") else None
    scaled = partial(_scale_outputs, scale=scale.to(weight.dtype), transposed_groups=groups)
    layer.args[name] = derived(scaled, weight, dtype=weight.dtype, shape=weight.shape)
    parts = (layer.args["bias"], args["bias"], args["running_mean"])
    names = tuple(name for part in parts if part is not None for name in part.constant.names)
    bias = Constant.of(shift, names, weight.constant.tag)
    layer.args["bias"] = IrTensor(weight.dtype, tuple(shift.shape), constant=bias)
    layer.outputs, layer.origins = [norm.output], layer.origins + norm.origins


def _scale_outputs(
    weight: torch.Tensor, scale: torch.Tensor, transposed_groups: int | None
) -> torch.Tensor:
    if transposed_groups is None:
        return weight * scale.reshape(-1, *[1] * (weight.dim() - 1))
    # A transposed convolution's weight is [inputs, outputs per group, ...].
    grouped = weight.unflatten(0, (transposed_groups, -1))
    factors = scale.reshape(transposed_groups, 1, -1, *[1] * (weight.dim() - 2))
    return (grouped * factors).flatten(0, 1)
