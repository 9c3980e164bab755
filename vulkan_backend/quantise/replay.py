"""Runs a program on samples side by side, so that each layer meets all its inputs at once."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node

from serialization.operator_table import Trait, has_trait
from vulkan_backend.fx import nodes
from vulkan_backend.fx.evaluation import Evaluation
from vulkan_backend.fx.signature import read_signature, user_inputs
from vulkan_backend.ir.constant import identity
from vulkan_backend.quantise.quantiser import matrix_key

# The positions of the input, the weight and the bias, and whether the weight is held transposed.
_FORMS = {
    "aten.linear.default": (0, 1, 2, False),
    "aten.mm.default": (0, 1, None, True),
    "aten.addmm.default": (1, 2, 0, True),
    "aten.embedding.default": (1, 0, None, False),
}
_PERMUTES = "aten.permute.default", "aten.permute_copy.default"


@dataclass(frozen=True, eq=False)
class MatrixCall:
    node: Node
    input: Node
    """Rows of features, or a table's indices."""
    weight: Node
    """Made only from constants. It is [rows, depth], or with `routes`, [experts, rows, depth]."""
    transposed: bool
    bias: Node | None = None
    routes: Node | None = None

    @property
    def is_table(self) -> bool:
        return nodes.operator_name(self.node) == "aten.embedding.default"

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.input, self.bias, self.routes) if node]


def matrix_calls(graph: Graph, weights: Collection[Node]) -> Iterator[MatrixCall]:
    """Finds the calls of a program that multiply by a constant matrix, or look rows up in one."""
    constants = set(weights)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if constants.issuperset(node.all_input_nodes):
            constants.add(node)
        elif call := _plain(node, constants) or _routed(node, constants):
            weight = nodes.example(call.weight)
            if weight.is_floating_point() and weight.numel():
                yield call


def _plain(node: Node, constants: Collection[Node]) -> MatrixCall | None:
    form = _FORMS.get(nodes.operator_name(node))
    if form is None or any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta")):
        return None
    *places, transposed = form
    x, weight, bias = (None if at is None else (*node.args, None)[at] for at in places)
    if weight not in constants or nodes.example(weight).dim() != 2:
        return None
    return MatrixCall(node, x, _before_widening(weight), transposed, bias)


def _routed(node: Node, constants: Collection[Node]) -> MatrixCall | None:
    """A batch of vectors, each by the matrix that an index picks. passes/routing.py says more."""
    if nodes.operator_name(node) != "aten.bmm.default":
        return None
    for at in 0, 1:
        value, routes, transposed = node.args[at], None, bool(at)
        while value not in constants and value.op == "call_function":
            name = nodes.operator_name(value)
            if name == "aten.index.Tensor" and routes is None and len(value.args[1]) == 1:
                (routes,) = value.args[1]
            elif name in _PERMUTES and len(value.args[1]) == 3 and value.args[1][0] % 3 == 0:
                transposed ^= value.args[1][1] % 3 == 2
            elif not has_trait(name, Trait.CAST):
                break
            value = value.args[0]
        length = nodes.example(node).shape[2 - at]
        is_vectors = isinstance(length, int) and length == 1
        if routes and is_vectors and value in constants and nodes.example(value).dim() == 3:
            return MatrixCall(
                node, node.args[1 - at], _before_widening(value), transposed, routes=routes
            )
    return None


def _before_widening(weight: Node) -> Node:
    """The 16-bit constant behind a cast to float32, which has the same values."""
    if weight.op == "call_function" and has_trait(nodes.operator_name(weight), Trait.CAST):
        source, result = nodes.example(weight.args[0]), nodes.example(weight)
        if source.dtype in (torch.float16, torch.bfloat16) and result.dtype == torch.float32:
            return weight.args[0]
    return weight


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
        self._weight_values = {n: w.tensor.detach() for n, w in self._weights.items()}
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
        results, graph = self._results if to_the_end else [], self._program.graph
        # A layer makes its own matrix, and a call that nothing needs must keep no value alive.
        sources = {node: call.operands for node, call in self._calls.items()}
        sources[graph.output_node()] = results
        needed = set(sources)
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(sources.get(node, node.all_input_nodes))
            else:
                sources[node] = []
        inputs = user_inputs(self._program)
        runs = [self._start(dict(zip(inputs, each, strict=True)), sources) for each in samples]
        for call in self._calls.values():
            self._run_layer(call, runs, visit)
        return [[run.value(node) for node in results] for run in runs]

    def _start(self, given: dict[Node, Any], sources: Mapping[Node, list[Node]]) -> Evaluation:
        module = self._program.graph_module
        return Evaluation(module, self._weight_values | given, "a calibration sample", sources)

    def _run_layer(self, call: MatrixCall, runs: Sequence[Evaluation], visit: Visit) -> None:
        matrix, feeds = self._matrix_of[call.node], []
        experts, _, depth = matrix.shape
        for run in runs:
            x, routes = run.value(call.input), call.routes and run.value(call.routes) % experts
            flat = x.flatten() if call.is_table else x.reshape(-1, depth).float()
            feeds.append(Feed(flat, routes, call.is_table))
        layer, example = visit(matrix, feeds), nodes.example(call.node)
        for run, feed in zip(runs, feeds, strict=True):
            shape, bias = run.value(call.input).shape, call.bias and run.value(call.bias)
            if not run.readers[call.node]:
                run.settle(call.node, None)
                continue
            try:
                y = layer(feed)
            except IndexError as error:
                raise run.failure(call.node, error) from error
            if call.routes:
                y = y.unsqueeze(2 if example.shape[2] == 1 else 1)
            else:
                y = y.view(*(shape if call.is_table else shape[:-1]), y.shape[1])
            run.settle(call.node, (y if bias is None else y + bias).to(example.dtype))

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
        if node in self._weight_values:
            return self._weight_values[node]
        given = {source: self._constant(source) for source in node.all_input_nodes}
        return self._start(given, {}).compute(node)
