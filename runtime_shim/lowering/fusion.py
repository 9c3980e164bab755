"""Finds the calls that a matrix product can absorb, and the updates that can be made in place.

Fusing here instead of at export leaves files in stock forms, and speeds up stock-made ones too.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from runtime_shim.kernels.epilogue import Activation
from runtime_shim.lowering.graph import Graph, Step, device_dtype
from runtime_shim.operators import OPERATORS
from serialization.vk.graph import VkTensor

_PLAIN_ACTIVATIONS = {
    "aten.relu.default": Activation("clamp", 0.0),
    "aten.relu6.default": Activation("clamp", 0.0, 6.0),
    "aten.hardswish.default": Activation("hardswish"),
    "aten.silu.default": Activation("silu"),
}


@dataclass
class Fused:
    """A call, then perhaps a residual addition, then perhaps an activation."""

    step: Step
    absorbed: list[Step] = field(default_factory=list)
    residual: int | None = None
    activation: Activation | None = None
    in_place: bool = False

    @property
    def last(self) -> Step:
        return self.absorbed[-1] if self.absorbed else self.step


def fuse(graph: Graph, absorb: bool = True) -> list[Fused]:
    """Without `absorb`, every call keeps its own result."""
    users: defaultdict[int, list[Step]] = defaultdict(list)
    for step in graph.steps:
        for index in graph.leaves(step.args):
            users[index].append(step)
    # A fused call moves to its last part's place, so it must not pass a write to what it reads.
    changing = graph.states.keys() - graph.named_states
    taken: set[int] = set()
    schedule = []
    for step in graph.steps:
        if step.call in taken:
            continue
        fused = Fused(step, in_place=_updates_in_place(graph, step, users))
        if absorb and OPERATORS[step.name].takes_epilogue and not changing:
            while graph.readers[value := fused.last.output] == 1 == len(users[value]):
                user = users[value][0]
                if user.call in taken or user.call <= fused.last.call:
                    break
                if not _absorb(graph, fused, user):
                    break
                fused.absorbed.append(user)
                taken.add(user.call)
        schedule.append(fused)
    return sorted(schedule, key=lambda fused: fused.last.call)


def _absorb(graph: Graph, fused: Fused, user: Step) -> bool:
    values, value = graph.source.values, fused.last.output
    before, after = values[value], values[user.output]
    if not (isinstance(before, VkTensor) and isinstance(after, VkTensor)) or fused.activation:
        return False
    if device_dtype(before) != device_dtype(after) or value in graph.states:
        return False
    if user.name == "aten.add.Tensor" and len(user.args) == 3 and fused.residual is None:
        other = user.args[user.args[0] == value]
        if values[user.args[2]] == 1 and isinstance(values[other], VkTensor):
            fused.residual = other
        return fused.residual is not None
    if user.args[0] == value:
        fused.activation = _activation(user.name, [values[index] for index in user.args[1:]])
    return fused.activation is not None


def _activation(name: str, args: list[object]) -> Activation | None:
    match name, args:
        case "aten.gelu.default", ["none" | "tanh" as form]:
            return Activation("gelu" if form == "none" else "gelu_tanh")
        case "aten.clamp.default" | "aten.hardtanh.default", [
            int() | float() | None as low,
            int() | float() | None as high,
        ]:
            return Activation.clamp(low, high)
    return _PLAIN_ACTIVATIONS.get(name)


def _updates_in_place(graph: Graph, step: Step, users: dict[int, list[Step]]) -> bool:
    """Whether nothing else reads a buffer's old value, and this call's result replaces it."""
    state = step.args[0] if step.args else None
    if state not in graph.states or graph.readers[state] != 1:
        return False
    return any(u.name == "aten.clone.default" and u.output == state for u in users[step.output])
