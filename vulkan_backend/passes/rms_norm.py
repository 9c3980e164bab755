"""Recognise `x * rsqrt(mean(x ** 2, -1) + eps) * weight` as one call."""

from collections.abc import Mapping
from typing import Any

from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, is_constant

_MUL = "aten.mul.Tensor"


def fuse_rms_norm(graph: IrGraph) -> None:
    producers, users = graph.producers(), graph.users()
    for call in graph.calls:
        match = _match(call, producers) if call.name == _MUL else None
        if match is None:
            continue
        source, eps, steps = match
        if any(len(users[step.output]) > 1 for step in steps[:-1]):
            continue
        last, weight = call, None
        if len(users[call.output]) == 1 and (user := users[call.output][0]) is not None:
            weight = _gain(user, call.output)
            if weight is not None:
                last = user
                steps.append(user)
        last.origins = tuple(origin for step in steps for origin in step.origins)
        last.name, last.evaluate = "et_vk.rms_norm.default", None
        last.args = {"input": source, "weight": weight, "eps": eps}


def _match(
    mul: IrCall, producers: Mapping[Any, IrCall]
) -> tuple[IrTensor, float, list[IrCall]] | None:
    def behind(call: IrCall | None, *names: str, argument: str = "self") -> IrCall | None:
        found = producers.get(call.args[argument]) if call else None
        return found if found and found.name in names else None

    for operand, factor in (("self", "other"), ("other", "self")):
        source = mul.args[operand]
        rsqrt = behind(mul, "aten.rsqrt.default", argument=factor)
        add = behind(rsqrt, "aten.add.Tensor", "aten.add.Scalar")
        mean = behind(add, "aten.mean.dim")
        square = behind(mean, "aten.pow.Tensor_Scalar", _MUL)
        if not (rsqrt and add and mean and square) or square.args["self"] is not source:
            continue
        steps = [square, mean, add, rsqrt, mul]
        squared = square.args.get("exponent") == 2 or square.args.get("other") is source
        last_axis = mean.args["dim"] in ([-1], [len(source.shape) - 1]) and mean.args["keepdim"]
        one_dtype = all(step.output.dtype == source.dtype for step in steps)
        eps = _number(add.args["other"]) if add.args["alpha"] == 1 else None
        if source.shape and squared and last_axis and one_dtype and eps is not None:
            return source, eps, steps
    return None


def _number(arg: Any) -> float | None:
    if is_constant(arg) and arg.shape == ():
        return float(arg.constant.load())
    return float(arg) if isinstance(arg, int | float) else None


def _gain(call: IrCall, normed: IrTensor) -> IrTensor | None:
    if call.name != _MUL or call.output.dtype != normed.dtype:
        return None
    other = call.args["other" if call.args["self"] is normed else "self"]
    fits = is_constant(other) and other.shape == normed.shape[-1:]
    return other if fits and other.dtype.is_floating_point else None
