"""Runs a program on samples side by side, so that each layer meets all its inputs at once."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from serialization.errors import InputError, first_line
from vulkan_backend.calibration.layers import MatrixCall, matrix_calls
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import read_signature, user_inputs
from vulkan_backend.ir.constant import Constant, identity
from vulkan_backend.quantise.quantiser import matrix_key


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    key: str
    name: str
    shape: tuple[int, int, int]
    """Experts, rows and depth. A plain layer is one expert."""
    load: Callable[[], Tensor]
    """Its values in that shape, and in the model's own dtype."""


class Feed(NamedTuple):
    """One sample's input to a layer."""

    x: Tensor
    """float32 [tokens, depth], or a table's indices as [tokens]."""
    routes: Tensor | None
    is_table: bool

    def times(self, weights: Tensor) -> Tensor:
        """The layer's float32 result without its bias."""
        if self.is_table:
            return weights[0][self.x].float()
        if self.routes is None:
            return self.x @ weights[0].float().t()
        result = self.x.new_empty(len(self.x), weights.shape[1])
        for expert in self.routes.unique().tolist():
            chosen = self.routes == expert
            result[chosen] = self.x[chosen] @ weights[expert].float().t()
        return result


Visit = Callable[[WeightMatrix, Sequence[Feed]], Callable[[Feed], Tensor]]
"""Sees a layer's inputs in all samples, and returns the function that stands for the layer."""


class Replay:
    """A value is dropped after its last reader, and a matrix is made only while its layer runs."""

    def __init__(self, program: ExportedProgram, changing: Collection[Hashable]) -> None:
        self._program, self._weights = program, read_signature(program).weights
        fixed = [n for n, w in self._weights.items() if identity(w.tensor) not in changing]
        self._calls = {call.node: call for call in matrix_calls(program.graph, fixed)}
        self.matrices: dict[str, WeightMatrix] = {}
        self._matrix_of = {node: self._matrix(call) for node, call in self._calls.items()}
        self.tables = {self._matrix_of[n].key for n, c in self._calls.items() if c.is_table}
        specs, results = program.graph_signature.output_specs, program.graph.output_node().args[0]
        self._results = [
            result
            for spec, result in zip(specs, results, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(result, Node)
        ]

    def run(
        self, samples: Sequence[Sequence[Any]], visit: Visit, *, to_the_end: bool = True
    ) -> list[list[Any]]:
        """Each sample's outputs. Without `to_the_end`, it stops once it has visited every layer."""
        values: dict[Node, list[Any]] = {
            node: [sample[at] for sample in samples]
            for at, node in enumerate(user_inputs(self._program))
        }
        steps = self._steps([*self._calls, *self._results * to_the_end])
        readers = Counter(source for node in steps for source in self._sources(node))
        readers.update(self._results * to_the_end)
        for node in steps:
            if node in self._calls:
                values[node] = self._run_layer(self._calls[node], values, visit, readers[node] > 0)
            elif node.op == "call_function":
                own = {source: values[source] for source in node.all_input_nodes}
                values[node] = [
                    _call(node, {source: each[at] for source, each in own.items()})
                    for at in range(len(samples))
                ]
            elif node not in values:
                values[node] = [self._constant(node)] * len(samples)
            for source in self._sources(node):
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return [[values[n][at] for n in self._results * to_the_end] for at in range(len(samples))]

    def _steps(self, wanted: list[Node]) -> list[Node]:
        needed = set(wanted)
        for node in reversed(self._program.graph.nodes):
            if node in needed:
                needed.update(self._sources(node))
        return [node for node in self._program.graph.nodes if node in needed]

    def _sources(self, node: Node) -> list[Node]:
        return self._calls[node].operands if node in self._calls else list(node.all_input_nodes)

    def _run_layer(
        self, call: MatrixCall, values: Mapping[Node, list[Any]], visit: Visit, is_read: bool
    ) -> list[Tensor]:
        matrix, feeds, results = self._matrix_of[call.node], [], []
        experts, _, depth = matrix.shape
        for at, x in enumerate(values[call.input]):
            routes = values[call.routes][at] % experts if call.routes else None
            flat = x.flatten() if call.is_table else x.reshape(-1, depth).float()
            feeds.append(Feed(flat, routes, call.is_table))
        layer, example = visit(matrix, feeds), nodes.example(call.node)
        for at, x in enumerate(values[call.input] if is_read else ()):
            try:
                y = layer(feeds[at])
            except IndexError as error:
                raise _failure(call.node, error) from error
            if call.routes:
                y = y.unsqueeze(2 if example.shape[2] == 1 else 1)
            else:
                y = y.view(*(x.shape if call.is_table else x.shape[:-1]), y.shape[1])
            results.append((y + values[call.bias][at] if call.bias else y).to(example.dtype))
        return results

    def _matrix(self, call: MatrixCall) -> WeightMatrix:
        def load() -> Tensor:
            weight = self._constant(call.weight)
            weight = weight.mT if call.transposed else weight
            return weight if call.routes else weight[None]

        weight, source = load(), call.weight
        while source not in self._weights and source.all_input_nodes:
            source = source.all_input_nodes[0]
        name = self._weights[source].name if source in self._weights else source.name
        key = matrix_key(weight.flatten(0, 1))
        return self.matrices.setdefault(key, WeightMatrix(key, name, tuple(weight.shape), load))

    def _constant(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self._program.graph_module, node.target)
        if weight := self._weights.get(node):
            return Constant.of(weight.tensor, (weight.name,)).load()
        return _call(node, {source: self._constant(source) for source in node.all_input_nodes})


def _call(node: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    # Eager kernels may choose other strides than tracing expected.
    target = torch.reshape if node.target is torch.ops.aten.view.default else node.target
    try:
        return target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise _failure(node, error) from error


def _failure(node: Node, error: Exception) -> InputError:
    place = nodes.origin(node)
    return InputError(f"the model fails in {place} on a calibration sample: {first_line(error)}")
