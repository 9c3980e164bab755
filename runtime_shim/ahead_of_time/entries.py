"""What a model's compiled file offers: its methods, or for ExecuTorch, each of its delegates."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from runtime_shim.compiler.graph import Graph, own_caches
from runtime_shim.compiler.tensor import BlobInfo, State
from runtime_shim.host.cpu_values import FrameLayout
from runtime_shim.inputs import ValueSpec, signature_of, spec_of
from serialization import FormatError, InputError, UnsupportedError, pte
from serialization.debug_info import layer_of
from serialization.extras.conditions import Condition, Size, in_names
from serialization.io.byte_range import ByteRange
from serialization.model import Model, find_method
from serialization.vk.graph import VkBytes, VkTensor


@dataclass
class EntryPoint:
    """One graph, whose inputs and outputs are all tensors. Those of one name are one method."""

    name: str
    graph: Graph
    inputs: Sequence[ValueSpec]
    outputs: Sequence[ValueSpec]
    sources: Sequence[int]
    """For each of the graph's inputs, its position in `inputs`."""
    results: Sequence[int]
    """For each of `outputs`, its position among the graph's."""
    conditions: Sequence[Condition]
    axes: dict[Size, int]
    """Each size that a condition may name, with its position among a plan's sizes."""
    input_names: Sequence[str]
    """As the conditions number them."""
    layer_of: Callable[[int], str]
    positions: int | None = None
    """The graph's input that says which slots of its caches a run writes."""

    def place(self, call: int) -> str:
        layer = self.layer_of(call)
        return self.graph.call_name(call) + (f" in {layer}" if layer else "")


@dataclass
class Entries:
    model: Model
    found: list[EntryPoint] = field(default_factory=list)
    blobs: dict[str, ByteRange] = field(default_factory=dict)
    """The constants that the graphs name. An inline one has its SHA256 for a key."""
    _states: dict[str, State] = field(default_factory=dict)

    def add_methods(self, names: Collection[str]) -> None:
        """With no names, every method that computes anything."""
        every = [n for n in self.model.method_names() if find_method(self.model, n).instructions]
        graphs = [(n, g) for n in dict.fromkeys(names or every) for g in self.model.graphs_of(n)]
        for name, method in graphs:
            step = self._only_call(method)
            signature = signature_of(method, self.model.metadata.methods.get(method.name))
            # Export writes a plain scalar's value into the graph, and leaves the input unused.
            inputs = zip(method.inputs, signature.inputs, strict=True)
            tensors = [(index, spec) for index, spec in inputs if spec.shape is not None]
            outputs = list(zip(method.outputs, signature.outputs, strict=True))
            self._add(name, method, step, tensors, outputs)
        self._finish()

    def by_method(self) -> list[list[int]]:
        """The positions in `found` of each method's graphs."""
        names = dict.fromkeys(each.name for each in self.found)
        return [[at for at, each in enumerate(self.found) if each.name == name] for name in names]

    def add_delegates(self) -> None:
        """Each is named by the SHA256 of its blob, which is all that a backend is told of it."""
        self.model.check_shared_buffers()
        first_uses: dict[str, tuple[EntryPoint, str]] = {}
        for method in self.model.program.methods.values():
            signature = signature_of(method, self.model.metadata.methods.get(method.name))
            known = dict(zip(method.inputs, signature.inputs, strict=True))
            calls: list[EntryPoint] = []
            for position, blob in self.model.delegate_blobs(method).items():
                step = method.instructions[position]
                assert isinstance(step, pte.DelegateCall)
                count = len(self.model.graphs[blob].graph.input_ids)
                specs = [
                    (
                        index,
                        known.get(index) or spec_of(f"intermediate {index}", method.values[index]),
                    )
                    for index in step.args
                ]
                self._add(blob.sha256(), method, step, specs[:count], specs[count:])
                calls.append(entry := self.found[-1])
                first, owner = first_uses.setdefault(entry.name, (entry, method.name))
                if first is not entry:
                    self._check_same(first, self.found.pop(), owner, method)
            self._check_range(method, signature.inputs, calls)
        layouts = map(FrameLayout, self.model.program.methods.values())
        on_host = {key for layout in layouts for key, _ in layout.state.values()}
        if shared := [name for name in self._states if name in on_host]:
            raise UnsupportedError(
                f"{self.model.origin}: the CPU and a delegate both use the buffer "
                f"{min(shared)!r}, and the C player keeps its buffers to itself"
            )
        self._finish()

    def _check_range(
        self, method: pte.PteMethod, inputs: Sequence[ValueSpec], calls: Sequence[EntryPoint]
    ) -> None:
        """ExecuTorch checks only upper bounds, and a delegate sees only its own inputs.

        If its sizes come from an earlier step, another must refuse what tracing ruled out.
        """
        taken = [spec for each in calls for spec in each.inputs]
        if all(spec in inputs or spec.shape == spec.min_shape for spec in taken):
            return
        names = [spec.name for spec in inputs]
        checked = {condition.text for each in calls for condition in each.conditions}
        rules = [
            in_names(text, names) for text in self.model.conditions(method) if text not in checked
        ]
        rules += [
            f"{spec.name}.shape[{axis}] >= {low}"
            for spec in inputs
            if spec not in taken
            for axis, (low, high) in enumerate(
                zip(spec.min_shape or (), spec.shape or (), strict=True)
            )
            if 1 < low < high
        ]
        if rules:
            raise UnsupportedError(
                f"{self._label(method)} was traced only for {rules[0]}, and no delegate gets the "
                f"inputs to check that{self._cpu_operators(method)}; export it with fixed sizes"
            )

    def _check_same(
        self, first: EntryPoint, other: EntryPoint, owner: str, method: pte.PteMethod
    ) -> None:
        """Two calls of equal blobs have one plan, and one copy of the state."""

        def allowed(entry: EntryPoint) -> object:
            ports = [(each.dtype, each.min_shape, each.shape) for each in entry.inputs]
            return ports, entry.sources, entry.results, [each.text for each in entry.conditions]

        has_own_state = first.graph.states.keys() - first.graph.named_states
        if has_own_state or allowed(first) != allowed(other):
            raise UnsupportedError(
                f"{self._label(method)} repeats a delegate of method {owner!r} with other "
                f"{'state' if has_own_state else 'inputs'}, and ExecuTorch does not tell a "
                "backend which is which; export them as separate files"
            )

    def _label(self, method: pte.PteMethod) -> str:
        return f"{self.model.origin}: method {method.name!r}"

    def _cpu_operators(self, method: pte.PteMethod) -> str:
        known = [each for each in self.model.metadata.cpu_operators if each.method == method.name]
        names = [each.operator + (f" in {each.layer}" if each.layer else "") for each in known]
        names = list(dict.fromkeys(names or method.operators))
        return f" (on the CPU: {', '.join(names[:3])}{', ...' * (len(names) > 3)})" if names else ""

    def _only_call(self, method: pte.PteMethod) -> pte.DelegateCall:
        match method.instructions:
            case [pte.DelegateCall() as step] if self.model.delegate_blobs(method):
                return step
        raise UnsupportedError(
            f"{self._label(method)} is not one call of a Vulkan delegate"
            f"{self._cpu_operators(method)}; run it through ExecuTorch, with --embed"
        )

    def _add(
        self,
        name: str,
        method: pte.PteMethod,
        step: pte.DelegateCall,
        inputs: Sequence[tuple[int, ValueSpec]],
        outputs: Sequence[tuple[int, ValueSpec]],
    ) -> None:
        """`inputs` and `outputs` have each one's index among the method's values."""
        label, source = self._label(method), self.model.graphs[method.delegates[step.delegate].blob]
        blob_of = partial(self._blob, source.inline)
        graph = Graph(source.graph, label, blob_of, self._states, len(self.found))
        given, made = step.args[: len(graph.inputs)], step.args[len(graph.inputs) :]
        if len(made) != len(source.graph.output_ids):
            raise FormatError(f"{label} does not match its delegate; export it again")
        ports = [
            source.graph.values[i] for i in (*source.graph.input_ids, *source.graph.output_ids)
        ]
        indices = [index for index, _ in inputs]
        if graph.size_inputs or not all(isinstance(value, VkTensor) for value in ports):
            raise UnsupportedError(
                f"{label} passes a size to or from its delegate as a number, and the C player "
                "takes only tensors; export it with vkpte's default target"
            )
        if not (set(given) <= set(indices) and all(index in made for index, _ in outputs)):
            raise UnsupportedError(
                f"{label} has a constant, a buffer or an input that goes round its delegate; "
                "run it through ExecuTorch, with --embed"
            )
        starts = first_axes([spec for _, spec in inputs])
        axes = {
            (method.inputs.index(index), axis): start + axis
            for (index, spec), start in zip(inputs, starts, strict=False)
            if index in method.inputs
            for axis in range(len(spec.shape or ()))
        }
        try:
            conditions = [Condition(text) for text in self.model.conditions(method)]
        except ValueError as error:
            raise FormatError(f"{label}: a condition on its sizes is damaged: {error}") from None
        signature = signature_of(method, self.model.metadata.methods.get(method.name))
        self.found.append(
            EntryPoint(
                name,
                graph,
                [spec for _, spec in inputs],
                [spec for _, spec in outputs],
                [indices.index(index) for index in given],
                [made.index(index) for index, _ in outputs],
                [each for each in conditions if axes.keys() >= set(each.sizes)],
                axes,
                [spec.name for spec in signature.inputs],
                partial(layer_of, self.model, method, step.delegate),
            )
        )

    def _blob(self, inline: ByteRange, constant: VkBytes) -> BlobInfo:
        if key := constant.named_key:
            data = self.model.data[key]
        else:
            data = inline.slice(constant.offset, constant.length, "an inline constant")
            key = data.sha256()
        self.blobs.setdefault(key, data)
        return BlobInfo((key,), data.size, f"weight {self.model.describe(key)}")

    def _finish(self) -> None:
        if not self.found:
            raise InputError(f"{self.model.origin} has no Vulkan delegate to compile")
        users = Counter(state for each in self.found for state in each.graph.states.values())
        for each in self.found:
            each.graph.caches, each.positions = own_caches(each.graph, users)


def first_axes(inputs: Sequence[ValueSpec]) -> list[int]:
    """Where each input's axes start among a plan's sizes, and then the number of those."""
    starts = [1]
    for spec in inputs:
        starts.append(starts[-1] + len(spec.shape or ()))
    return starts
