"""Traces each method into graphs that together take the sizes which it declares.

A trace follows one side of each branch on a size. So a declared size that no graph takes yet gets a
trace of its own, and the runtime picks the first graph whose conditions hold. A method's further
graphs are its *variants*, which the file holds as methods named `forward#1` and so on.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError, InputError
from serialization.extras.conditions import Size, in_names, size_name
from serialization.extras.metadata import MethodInfo
from vulkan_backend.compat import dims, pytree
from vulkan_backend.frontend import capture
from vulkan_backend.frontend.aliases import refuse_overlaps
from vulkan_backend.frontend.declared_sizes import DeclaredSizes, Point, resized, shapes_of, takes
from vulkan_backend.frontend.interface import describe, refuse_multiples
from vulkan_backend.frontend.predicted_sizes import MAX_PREDICTED_SIZE, bound_predicted_sizes
from vulkan_backend.frontend.scalars import Scalars
from vulkan_backend.frontend.size_conditions import (
    InputSizes,
    branches_that_matter,
    recorded_branches,
    size_conditions,
)
from vulkan_backend.fx import nodes
from vulkan_backend.fx.failures import export_step

MAX_GRAPHS = 8
"""How many graphs a method gets by itself. Each costs an export's time, though no weights."""
_MAX_FAILURES = 6


@dataclass
class Traced:
    """One graph as the frontend leaves it."""

    model: Any
    examples: Any
    """The positional and the keyword arguments, or None if an exported program has lost them."""
    original: ExportedProgram
    program: ExportedProgram
    """Functional, and decomposed to the operators of the table."""
    info: MethodInfo
    pinned: ExportError | None = None
    """If the model's code fixed a size that is declared dynamic, the error that says where."""


@dataclass
class Frontend:
    decompose: Callable[[ExportedProgram], ExportedProgram]
    has_variants: bool
    """Whether the runtime checks conditions on sizes, and picks a variant by them."""
    max_predicted_size: int = MAX_PREDICTED_SIZE
    notes: list[str] = field(default_factory=list)
    _scalars: Scalars = field(default_factory=Scalars)

    def trace(
        self,
        model: Any,
        examples: Any,
        dynamic_shapes: Any,
        changing: Callable[[Iterable[ExportedProgram]], set[Hashable]],
    ) -> dict[str, Traced]:
        """Every graph by its name. `changing` finds the weights that are written or replaced."""
        methods = capture.by_method(model, examples, dynamic_shapes)
        while True:
            self.notes.clear()
            graphs: dict[str, Traced] = {}
            for name, arguments in methods.items():
                first, *others = self._graphs(name, *arguments)
                first.info.variants = [f"{name}#{at + 1}" for at in range(len(others))]
                if taken := methods.keys() & first.info.variants:
                    raise InputError(
                        f"a graph of '{name}' needs the name {min(taken)!r}; rename it"
                    )
                graphs |= zip([name, *first.info.variants], [first, *others], strict=True)
            refuse_overlaps((name, each.original) for name, each in graphs.items())
            # Only after decomposing do the writes inside nested graphs show.
            refuse_overlaps((name, each.program) for name, each in graphs.items())
            found = changing(each.program for each in graphs.values())
            if found.isdisjoint(self._scalars.used):
                return graphs
            self._scalars = Scalars({*self._scalars.changing, *found})

    def _graphs(self, name: str, model: Any, examples: Any, shapes: Any) -> list[Traced]:
        if isinstance(model, ExportedProgram):
            graph = self._decomposed(name, self._described(model, model, []))
            if examples is not None:
                graph.examples = capture.as_arguments(name, examples)
            return [graph]
        listed = capture.listed_examples(name, examples)
        if len(listed) > 1 and not self.has_variants:
            raise InputError(f"the C++ runtime cannot choose a graph; give '{name}' one example")
        axes = capture.declared_axes(name, model, listed[0], shapes)
        graphs: list[Traced] = []
        for inputs in listed:
            if not any(
                takes(each.info, inputs) and _alike(each.examples, inputs) for each in graphs
            ):
                graph = self._graph(name, model, _past_one(inputs, axes), shapes, axes)
                graphs.append(self._decomposed(name, graph))
                _require_one_signature(name, graphs)
        pinned = next((each.pinned for each in graphs if each.pinned), None)
        if axes and self.has_variants and not (pinned and len(listed) > 1):
            self._fill_gaps(name, graphs, shapes, axes)
        elif pinned and len(listed) == 1:
            raise pinned
        return graphs

    def _fill_gaps(
        self, name: str, graphs: list[Traced], shapes: Any, axes: Mapping[Size, dims.Declared]
    ) -> None:
        first, limit = graphs[0], max(MAX_GRAPHS, len(graphs))
        traced = InputSizes(first.original)
        declared = DeclaredSizes(axes, first.examples, traced.axes)
        tried: set[Point] = set()
        narrow: set[Point] = set()  # Their graphs would close too little of the present gap.
        failures = 0
        while failures < _MAX_FAILURES:
            gaps = declared.gaps([each.info for each in graphs])
            choices = ((gap, point) for gap in gaps for point in _choices(gap, tried | narrow))
            if (choice := next(choices, None)) is None:
                break
            gap, point = choice
            inputs, sizes = declared.inputs(point), declared.sizes(point)
            try:
                graph = self._graph(name, first.model, inputs, shapes, axes, declared.ones(point))
                _require_one_signature(name, [first, graph])
                if declared.count(graph.info, gap) * (limit - len(graphs)) >= len(gap):
                    graphs.append(self._decomposed(name, graph))
                    tried.add(point)
                    narrow.clear()
                else:
                    narrow.add(point)
            except ExportError as error:
                # Most often the model itself refuses these sizes, and then so may the file.
                if capture.runs(first.model, inputs):
                    self._note_gap(name, first, sizes, axes, str(error))
                    tried.update(gap)
                tried.add(point)
                failures += 1
                continue
            # A branch may fix a size on one side. If every side does, the model needs a number.
            if graph.pinned and all(each.pinned for each in graphs):
                raise graph.pinned
            if len(narrow) == 2 or (narrow and len(graphs) == limit):
                cause = f"they need more than {limit} graphs; list the examples that it must take"
                self._note_gap(name, first, sizes, axes, str(graph.pinned or cause))
                break
        if first.pinned and all(each.pinned for each in graphs):
            raise first.pinned
        if len(graphs) == 1:  # What torch could not prove may yet be true of every declared size.
            relations, texts = traced.relations, first.info.conditions
            texts[:] = [
                text for text in texts if text in relations or not declared.always_holds(text)
            ]

    def _note_gap(
        self, name: str, first: Traced, sizes: Mapping[Size, int], axes: Iterable[Size], cause: str
    ) -> None:
        where = " and ".join(f"{size_name(*axis)} is {sizes[axis]}" for axis in axes)
        where = in_names(where, [item.name for item in first.info.inputs])
        self.notes.append(f"{name} refuses some declared sizes, as when {where}: {cause}")

    def _graph(
        self,
        name: str,
        model: torch.nn.Module,
        inputs: Any,
        shapes: Any,
        axes: Mapping[Size, dims.Declared],
        static: Mapping[Size, Any] = {},
    ) -> Traced:
        if axes:
            shapes = dims.relaxed(model, inputs, shapes, static)
        with recorded_branches() as branches:
            original, pins = capture.trace(
                name, model, inputs, shapes, self._scalars, proves_guards=not self.has_variants
            )
        graph = self._described(model, original, branches)
        required = [a for a, each in axes.items() if not each.may_be_static and a not in static]
        graph.pinned = capture.pinned_size(name, original, required, pins)
        return graph

    def _described(self, model: Any, original: ExportedProgram, branches: Any) -> Traced:
        """With the conditions so far. Its program is not decomposed yet, which takes longer."""
        capture.refuse_custom_classes(original)
        with export_step("find the conditions on its sizes"):
            info = describe(original)
            if not self.has_variants:
                refuse_multiples(original)
            taken = branches_that_matter(model, original, info.inputs, branches)
            info.conditions = size_conditions(original, info.inputs, taken)
        return Traced(model, original.example_inputs, original, original, info)

    def _decomposed(self, name: str, graph: Traced) -> Traced:
        with export_step("decompose the model"):
            refuse_overlaps([(name, program := graph.original)])
            if self.has_variants:
                program, notes = bound_predicted_sizes(program, self.max_predicted_size)
                self.notes += [note for note in notes if note not in self.notes]
            graph.program = self.decompose(program)
            # Decomposing makes assumptions of its own.
            more = size_conditions(graph.original, graph.info.inputs)
            graph.info.conditions = list(dict.fromkeys([*graph.info.conditions, *more]))
        return graph


def _past_one(inputs: Any, axes: Mapping[Size, dims.Declared]) -> Any:
    """torch takes a size of 1 for a constant, so such an axis of the example is made longer."""
    sizes = shapes_of(inputs)
    ones = {a: each for a, each in axes.items() if sizes.get(a) == each.size(1) and each.low < 2}
    return resized(inputs, {a: each.size(2) for a, each in ones.items() if not each.may_be_static})


def _choices(gap: list[Point], tried: set[Point]) -> Iterator[Point]:
    """A middling point, which is likeliest to stand for many. If that fails, the largest."""
    general = [point for point in gap if min(point) > 1] or gap
    return (point for point in (general[len(general) // 2], general[-1]) if point not in tried)


def _form(values: Iterable[Any]) -> list[Any]:
    return [(v.dtype, v.dim()) if torch.is_tensor(v) else repr(v) for v in values]


def _alike(first: Any, second: Any) -> bool:
    (leaves, spec), (others, other_spec) = map(pytree.tree_flatten, (first, second))
    return spec == other_spec and _form(leaves) == _form(others)


def _require_one_signature(name: str, graphs: list[Traced]) -> None:
    def outputs(graph: Traced) -> Any:
        values = nodes.example(graph.original.graph.output_node().args[0])
        return graph.info.outputs, _form(v if torch.is_tensor(v) else 0 for v in values)

    if not _alike(graphs[0].examples, graphs[-1].examples):
        raise InputError(f"the examples of '{name}' must differ only in their tensors' sizes")
    if outputs(graphs[0]) != outputs(graphs[-1]):
        raise ExportError(f"'{name}' gives outputs of other number, rank or dtype at other sizes")
