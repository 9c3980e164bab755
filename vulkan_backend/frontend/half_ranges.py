"""Runs a program on its example inputs, to see which of its values float16 would spoil."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from serialization.errors import InputError, first_line
from serialization.operator_table import family
from vulkan_backend.fx import nodes
from vulkan_backend.fx.evaluation import Evaluation
from vulkan_backend.fx.signature import FxSignature, read_signature, user_inputs
from vulkan_backend.ir.constant import chunks, identity

HALF_MAX = 65504.0
HALF_TINY = 2.0**-14
"""The smallest normal float16. Smaller numbers have fewer than 11 significant bits."""

KEPT_ELEMENTS = 256
"""Constants up to this size stay float32: narrowing them saves nothing and costs accuracy."""

_HEADROOM = 16  # For inputs that are larger or smaller than the examples.
_MAX_ERROR = 2.0**-7  # Sixteen times what rounding a result costs.
_MAX_ROUNDED_WEIGHT = 1 << 20


@dataclass
class Float32Values:
    """What must stay float32 in one method, by name."""

    wide: set[str] = field(default_factory=set)
    """Nodes whose values come near either end of float16's range, or that the model asks for."""
    exact: set[str] = field(default_factory=set)
    """Nodes whose rounding error a later call would magnify."""
    weights: set[str] = field(default_factory=set)
    states: set[str] = field(default_factory=set)
    """Mutable buffers, by the names under which the methods share them."""
    problem: str = ""
    """Why the program could not be run, if it could not."""


def find_float32_values(
    program: ExportedProgram,
    examples: Any,
    model: Any = None,
    written: dict[Hashable, Any] | None = None,
) -> Float32Values:
    """Run the functional `program` on `examples`, its arguments and keyword arguments.

    `written` holds what the methods before it have left in their buffers, and gains what it leaves.
    """
    written = {} if written is None else written
    found, signature = Float32Values(), read_signature(program)
    try:
        if examples is None:
            raise ValueError("the program has none")
        values = {
            n: written.get(identity(w.tensor), w.tensor) for n, w in signature.weights.items()
        }
        flat = program.call_spec.in_spec.flatten_up_to(examples)
        values |= dict(zip(user_inputs(program), flat, strict=True))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = _Observer(program.graph_module, values, found, signature).run()
        made = dict(zip(program.graph.output_node().args[0], outputs, strict=True))
        for node, update in signature.updates.items():
            written[identity(signature.weights[node].tensor)] = made[update]
    except Exception as error:  # Tracing never ran the model, so its examples may not suit it.
        found.problem = first_line(error.__cause__ or error)

    results = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    found.exact |= {n.name for spec, n in results if spec.kind == OutputKind.USER_INPUT_MUTATION}
    is_kept = _kept_by_model(model)
    calls = nodes.all_calls(program.graph_module)
    found.wide |= {node.name for node in calls if is_kept(nodes.module_path(node))}
    marked = found.wide | found.exact
    for node, weight in signature.weights.items():
        update = signature.updates.get(node)
        spoils = update is not None and (update.name in marked or _accumulates(node, update))
        if spoils or node.name in marked or is_kept(weight.name):
            found.weights.add(weight.name)
    return found


def share_states(
    methods: Iterable[tuple[Float32Values, FxSignature]], names: Mapping[Hashable, str]
) -> None:
    """A buffer has one dtype, so it stays float32 if any method needs that."""
    methods = list(methods)
    states = {
        names[identity(weight.tensor)]
        for found, signature in methods
        for weight in signature.weights.values()
        if weight.name in found.weights and identity(weight.tensor) in names
    }
    for found, _ in methods:
        found.states = states


def peak(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    parts = (chunk for chunk in chunks(tensor.detach()) if chunk.numel())
    return max((float(part.nan_to_num(0, 0, 0).abs().max()) for part in parts), default=0.0)


def _kept_by_model(model: Any) -> Callable[[str], object]:
    """Matches the paths that a transformers model lists as needing float32."""
    patterns = [
        re.escape(f"{path}." if path else "") + r"(.*\.)?" + re.escape(name) + r"(\.|$)"
        for path, module in (model.named_modules() if isinstance(model, torch.nn.Module) else ())
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, attribute, None) or ()
    ]
    return re.compile("|".join(patterns) or "(?!)").match


def _moves_data(node: Node) -> bool:
    name = nodes.operator_name(node)
    sums = name.startswith("aten.scatter_") or nodes.arguments(node).get("accumulate")
    return nodes.is_getitem(node) or (family(name) in ("View", "Copy", "Indexing") and not sums)


def _accumulates(buffer: Node, update: Node) -> bool:
    """Whether the buffer's new value is computed from its old one, so that errors add up."""
    computed: dict[Node, bool] = {buffer: False}
    for node in buffer.graph.nodes:
        if sources := [computed[source] for source in node.all_input_nodes if source in computed]:
            computed[node] = any(sources) or not _moves_data(node)
        if node is update:
            break
    return computed.get(update, False)


class _Observer(Evaluation):
    """Runs each call twice: as it is, and with its operands rounded to float16."""

    def __init__(
        self,
        module: GraphModule,
        given: Mapping[Node, Any],
        found: Float32Values,
        signature: FxSignature,
    ) -> None:
        super().__init__(module, given, "its examples")
        self._found = found
        self._constants = signature.weights.keys() - signature.updates.keys()
        self._given = set(module.graph.find_nodes(op="placeholder")) - signature.weights.keys()

    def run(self) -> Any:
        *body, output = self.module.graph.nodes
        for node in body:
            self.value(node)
        return map_arg(output.args[0], self.value)

    def _run_body(self, body: GraphModule, *operands: Any) -> Any:
        given = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        return _Observer(body, given, self._found, FxSignature()).run()

    def compute(self, node: Node) -> Any:
        result = super().compute(node)
        if node.op == "get_attr":  # A module is the body of a branch or a loop.
            return partial(self._run_body, result) if isinstance(result, GraphModule) else result
        if node.all_input_nodes and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
        elif _is_float32(result):
            size = peak(result)
            if size > HALF_MAX / _HEADROOM or 0 < size < HALF_TINY * _HEADROOM:
                self._found.wide.add(node.name)
        if _is_repeatable(node):
            self._try_rounding(node, result)
        return result

    def _try_rounding(self, node: Node, result: Any) -> None:
        narrowed = [source for source in node.all_input_nodes if self._would_narrow(source)]
        if not narrowed:
            return
        originals = {source: self.values[source] for source in narrowed}
        self.values |= {source: value.half().float() for source, value in originals.items()}
        try:
            spoiled = any(_differ(*pair) for pair in _used(node, result, super().compute(node)))
        except InputError:  # Rounding has made a matrix singular, for example.
            spoiled = True
        self.values |= originals
        for source in narrowed if spoiled else ():
            self._found.exact.update(each.name for each in _same_numbers(source))

    def _would_narrow(self, node: Node) -> bool:
        value = self.values[node]
        if not _is_float32(value) or node in self._given or node.name in self._found.wide:
            return False
        if node in self._constants:
            return KEPT_ELEMENTS < value.numel() <= _MAX_ROUNDED_WEIGHT and peak(value) <= HALF_MAX
        return True


def _is_repeatable(node: Node) -> bool:
    """Whether two runs agree. torch tags attention as random, but only its dropout is."""
    op, name = nodes.overload(node), nodes.operator_name(node)
    if op is None or "empty" in name or family(name) == "Random":
        return False
    return bool(family(name)) or torch.Tag.nondeterministic_seeded not in op.tags


def _is_float32(value: Any) -> bool:
    return type(getattr(value, "data", None)) is torch.Tensor and value.dtype == torch.float32


def _used(node: Node, *results: Any) -> Iterator[tuple[Any, ...]]:
    """For each of the node's results that is read, its value in each of `results`."""
    if not isinstance(results[0], list | tuple):
        yield results
        return
    for user in filter(nodes.is_getitem, node.users):
        if user.users:
            yield tuple(result[user.args[1]] for result in results)


def _differ(exact: Any, rounded: Any) -> bool:
    if not isinstance(exact, torch.Tensor):
        return bool(exact != rounded)
    if exact.shape != rounded.shape or not exact.is_floating_point():
        return not torch.equal(exact, rounded)
    allowed = _MAX_ERROR * peak(exact)
    pairs = zip(chunks(exact), chunks(rounded), strict=True)
    return not all(torch.allclose(a, b, rtol=0, atol=allowed, equal_nan=True) for a, b in pairs)


def _same_numbers(node: Node) -> Iterator[Node]:
    """The node, and what it is a view or a copy of, since the passes may remove those calls."""
    yield node
    if len(node.all_input_nodes) == 1 and family(nodes.operator_name(node)) in ("View", "Copy"):
        yield from _same_numbers(node.all_input_nodes[0])
