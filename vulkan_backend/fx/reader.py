"""Read one partition's FX nodes into the IR. The FX graph is never changed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from serialization.errors import ExportError
from serialization.operator_table import family
from serialization.vk.operator_names import CHECK, REPLACEABLE
from vulkan_backend.compat import schemas, sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxWeight
from vulkan_backend.fx.support import refusal
from vulkan_backend.ir.constant import Constant, identity
from vulkan_backend.ir.graph import IrCall, IrGraph, IrState, IrTensor, Size


@dataclass
class Partition:
    """`calls` are in graph order. Whatever else they read is a weight or one of `inputs`."""

    calls: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    updates: Mapping[Node, Node] = field(default_factory=dict)


def read_graph(
    partition: Partition, weights: Mapping[Node, FxWeight], state_names: Mapping[Hashable, str]
) -> IrGraph:
    return _Reader(weights, state_names).read(partition)


class _Reader:
    def __init__(
        self, weights: Mapping[Node, FxWeight], state_names: Mapping[Hashable, str]
    ) -> None:
        self.weights, self.state_names = weights, state_names
        self.graph = IrGraph()
        self.values: dict[Node, Any] = {}
        self.constants: dict[Hashable, IrTensor] = {}
        self.states: dict[Hashable, IrState] = {}

    def read(self, partition: Partition) -> IrGraph:
        for node in partition.inputs:
            self.values[node] = declare(nodes.example(node), node.name)
            self.graph.inputs.append(self.values[node])
        for node in partition.calls:
            if nodes.is_getitem(node):
                self.values[node] = self._value(node.args[0])[node.args[1]]
                self.values[node].node = node.name
            else:
                self._call(node)
        self.graph.outputs = [self._value(node) for node in partition.outputs]
        for buffer, update in partition.updates.items():
            self._state(self.weights[buffer]).update = self._value(update)
        self.graph.states = list(self.states.values())
        return self.graph

    def _call(self, node: Node) -> None:
        name, origin = nodes.operator_name(node), nodes.origin(node)
        if reason := refusal(node):
            raise ExportError(f"cannot delegate {name} in {origin}: {reason}")
        args = {key: self._value(arg) for key, arg in nodes.arguments(node).items()}
        result = self.values[node] = declare(nodes.example(node), node.name)
        many = isinstance(result, list)
        outputs = result if many else [result]
        evaluate = evaluator(name, nodes.overload(node))
        self.graph.calls.append(IrCall(name, args, outputs, (origin,), many, evaluate))

    def _value(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._value(item) for item in arg]
        if not isinstance(arg, Node):
            return arg
        if arg not in self.values:
            weight = self.weights[arg]
            mutable = identity(weight.tensor) in self.state_names
            read = self._replaceable if weight.replaceable_as else self._constant
            self.values[arg] = self._state(weight).value if mutable else read(weight)
        return self.values[arg]

    def _constant(self, weight: FxWeight) -> IrTensor:
        """Tied weights become one value, so that passes see all of its users."""
        tensor = self.constants.setdefault(identity(weight.tensor), _weight_tensor(weight))
        assert tensor.constant is not None
        if weight.name not in tensor.constant.names:
            tensor.constant.names += (weight.name,)
        return tensor

    def _replaceable(self, weight: FxWeight) -> IrTensor:
        """The result of a call, so that no pass takes it for a constant."""
        if (key := identity(weight.tensor)) not in self.constants:
            initial = _weight_tensor(weight)
            args = {"self": initial, "names": list(weight.replaceable_as)}
            self.constants[key] = initial.like()
            self.graph.calls.append(IrCall(REPLACEABLE, args, [self.constants[key]]))
        return self.constants[key]

    def _state(self, weight: FxWeight) -> IrState:
        key = identity(weight.tensor)
        if key not in self.states:
            initial = _weight_tensor(weight)
            self.states[key] = IrState(self.state_names[key], initial, initial.like())
        return self.states[key]


def _weight_tensor(weight: FxWeight) -> IrTensor:
    constant = Constant.of(weight.tensor, (weight.name,), weight.tag)
    return IrTensor(weight.tensor.dtype, tuple(weight.tensor.shape), constant=constant)


def declare(example: Any, node: str) -> Any:
    if isinstance(example, list | tuple):
        return [declare(item, "") for item in example]
    if not isinstance(example, torch.Tensor):
        return Size(node, sizes.at_largest(example))
    shape = tuple(sizes.bounds(size)[1] or 0 for size in example.shape)
    dynamic = tuple(axis for axis, size in enumerate(example.shape) if not sizes.is_static(size))
    return IrTensor(example.dtype, shape, node, dynamic)


def evaluator(name: str, op: Any) -> Callable[..., Any] | None:
    """How to fold a call. A folded input may have other strides than it had when traced."""
    if op is None or "empty" in name or name in ("sym_size.int", CHECK) or family(name) == "Random":
        return None

    def evaluate(args: Mapping[str, Any]) -> Any:
        if name == "aten.view_copy.default":
            return args["self"].reshape(args["size"])
        if name == "aten.as_strided_copy.default":
            args = {**args, "self": args["self"].clone(memory_format=torch.contiguous_format)}
        named = {p.name: args[p.name] for p in schemas.parameters(op) if p.kwarg_only}
        return op(*(value for key, value in args.items() if key not in named), **named)

    return evaluate
