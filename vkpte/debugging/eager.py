"""A PyTorch model as the reference, decomposed as export does it."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from runtime_shim.debugging.calls import Call
from runtime_shim.debugging.probe import LiveRun, Stop
from runtime_shim.inputs import as_array
from serialization import InputError
from serialization.debug_info import CALIBRATED, Operation
from vkpte.debugging.alignment import align, pieces_of, without_prefix, wrapper_prefix
from vkpte.debugging.evaluation import Rewrite, SteppedEvaluation, is_flow
from vkpte.debugging.overlap import Handles
from vkpte.debugging.reference import Pass, Subject
from vkpte.debugging.stored_weights import rounded_again, stored_rows
from vkpte.files.stored_matrices import stored_matrices
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.emit import provenance
from vulkan_backend.frontend import linear_systems
from vulkan_backend.frontend.decompose import decompose
from vulkan_backend.frontend.interface import describe
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import read_signature
from vulkan_backend.options import Options
from vulkan_backend.partition.lowering import prepared
from vulkan_backend.quantise.quantiser import GROUP_SIZE, Quantiser
from vulkan_backend.quantise.schemes import is_rounding_of
from vulkan_backend.targets import target_for

aten = torch.ops.aten

# Which argument is the weight, and whether it is held transposed.
_WEIGHTS = {
    aten.linear.default: (1, False),
    aten.embedding.default: (0, False),
    aten.mm.default: (1, True),
    aten.addmm.default: (2, True),
    aten.convolution.default: (1, False),
}
_COARSE = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(value.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(value, order="C"))


class EagerReference:
    """`own_prefix` is what a wrapper of ours has put before the module paths of `program`."""

    can_follow = True

    def __init__(
        self, name: str, program: ExportedProgram, subject: Subject, own_prefix: str = ""
    ) -> None:
        self.name, self.notes = name, list[str]()
        with quiet(), torch.no_grad():
            names = [item.name for item in describe(program).inputs]
            called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
            # torch's own checks of a matrix would give the program one more input.
            solvers = {op: rule for op, rule in linear_systems.RULES.items() if op in called}
            program = decompose(program, own=solvers)
            self._module = prepared(program, target_for(Options()))
        signature = read_signature(program, self._module.graph)
        self._weights = signature.weights
        self._given = {node: weight.tensor for node, weight in signature.weights.items()}
        self._given |= self._bind(names, subject)
        results = self._module.graph.output_node().args[0]
        self._outputs = [
            result
            for result, spec in zip(results, program.graph_signature.output_specs, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT
        ]

        calls = self._calls = nodes.all_calls(self._module)
        traced, places = provenance.operations(calls)
        for op in traced.values():
            op.module = without_prefix(op.module, own_prefix)
        table = subject.table
        prefix = wrapper_prefix(table.operations, list(traced.values()))
        self.table = dataclasses.replace(
            table,
            calls=[_renamed(call, prefix) for call in table.calls],
            operations=[_renamed(op, prefix) for op in table.operations],
        )
        self._stored = {op.handle: op for op in self.table.operations}
        self._twins = align(self.table.operations, list(traced.values()))
        self._pieces: dict[int, list[Node]] = {}
        for node in calls:
            self._pieces.setdefault(node.meta.get("debug_handle"), []).append(node)
        # The pieces of an operation share its debug handle, so here their positions stand in.
        by_place = {places[node]: at for at, node in enumerate(calls) if node in places}
        self._handles: dict[tuple[int, int], Handles] = {}
        for delegate, index, handle, piece in table.values:
            if twin := self._twins.get(handle):
                pieces = pieces_of(self._stored[handle], piece, twin)
                self._handles[delegate, index] = tuple(by_place[twin.handle, at] for at in pieces)
        self._name_inner_calls(own_prefix)
        self._is_quantised = any("dequantize" in nodes.operator_name(node) for node in calls)
        self._matrices = []
        if isinstance(subject, LiveRun) and table.quantize:
            self._matrices = stored_matrices(subject.model)
        if not table.operations and table.calls:
            self.notes.append(
                "the file has no debug information, so only its outputs were compared; export it "
                "with vkpte, or compare captures from two devices"
            )

    def _name_inner_calls(self, own_prefix: str) -> None:
        """torch does not record the modules in a branch or a loop, but their weights tell."""
        owners = {
            node: without_prefix(weight.name.rpartition(".")[0], own_prefix)
            for node, weight in self._weights.items()
        }
        top = set(owners)
        for part in nodes.graph_modules(self._module):
            for source in part.graph.find_nodes(op="get_attr"):
                flow = next(filter(is_flow, source.users), None)
                if flow is None:
                    continue
                slots = getattr(part, source.target).graph.find_nodes(op="placeholder")
                operands = flow.args[-1]
                pairs = zip(reversed(slots), reversed(operands), strict=False)
                owners |= {slot: owners[operand] for slot, operand in pairs if operand in owners}
        for call in self.table.calls:
            read = (s for h in call.handles[:1] for n in self._behind(h) for s in n.all_input_nodes)
            inner = (owners[source] for source in read if source in owners and source not in top)
            call.module = next(inner, call.module)

    def _bind(self, names: Sequence[str], subject: Subject) -> dict[Node, Any]:
        graph = self._module.graph
        slots = [n for n in graph.nodes if n.op == "placeholder" and n not in self._given]
        if len(slots) != len(subject.inputs):
            raise InputError(
                f"{self.name} takes {len(slots)} inputs ({', '.join(names)}), but "
                f"{subject.origin} takes {len(subject.inputs)}; give the model that was exported"
            )
        by_name = dict(zip(subject.input_names, subject.inputs, strict=True))
        inputs = [by_name[n] for n in names] if by_name.keys() == set(names) else subject.inputs
        bound = {}
        for name, slot, given in zip(names, slots, inputs, strict=True):
            bound[slot], example = as_tensor(given), nodes.example(slot)
            if not isinstance(example, torch.Tensor):
                continue
            shape = np.shape(given)
            if len(shape) != example.dim() or any(
                isinstance(size, int) and size != found
                for size, found in zip(example.shape, shape, strict=True)
            ):
                raise InputError(
                    f"{self.name} was traced with {name!r} of shape {list(example.shape)}, but it "
                    f"has shape {list(shape)}; give inputs that suit both the model and the file"
                )
            bound[slot] = torch.as_tensor(bound[slot]).to(example.dtype)
        return bound

    def handles(self, delegate: int, index: int) -> Handles:
        return self._handles.get((delegate, index), ())

    def start(self, *, fused: bool, as_stored: bool) -> Pass:
        rewrites: dict[Node, Rewrite] = {}
        for call in self.table.calls if as_stored else ():
            if node := self._layer(call):
                rewrites[node] = partial(self._quantise, call, *_WEIGHTS[node.target])
        evaluation = SteppedEvaluation(self._module, self._given, rewrites)
        return _EagerPass(evaluation, self._calls, self._handles, self._outputs)

    def explains(self, call: Call) -> bool:
        return self._is_quantised or self._layer(call) is not None

    def coarsest(self, call: Call) -> str:
        found = [node for handle in call.handles for node in self._behind(handle)]
        examples = nodes.leaves(nodes.example(found))
        kinds = {_COARSE.get(getattr(example, "dtype", None)) for example in examples}
        return next((kind for kind in _COARSE.values() if kind in kinds), "fp32")

    def changed(self, call: Call) -> Operation | None:
        for op in (self._stored[handle] for handle in call.handles):
            if op.checksum is not None:
                sums = provenance.checksums(self._behind(op.handle), self._weights)
                if sums and op.checksum not in sums.values():
                    return op
        return None

    def _behind(self, handle: int) -> list[Node]:
        twin = self._twins.get(handle)
        return self._pieces.get(twin.handle, []) if twin else []

    def _layer(self, call: Call) -> Node | None:
        """The node whose weight export quantised for this call."""
        if not (call.quantised and self.table.quantize and call.handles) or self._is_quantised:
            return None
        pending = list(self._behind(call.handles[0]))
        # A layer that ends with a view has its product just before.
        pending += [
            s for node in pending[:1] if node.target not in _WEIGHTS for s in node.all_input_nodes
        ]
        layers = {node for node in pending if node.target in _WEIGHTS}
        layer = layers.pop() if len(layers) == 1 else None
        return layer if self._can_round(call) or self._matrices else None

    def _can_round(self, call: Call) -> bool:
        """Whether export's rounding can be repeated here, which shows the least change of a weight.

        Calibration cannot be, and the scales of int4 outside a block format depend on the release.
        """
        is_plain = call.quantised == "int8" or "_blocks" in call.operator
        return "convolution" in call.operator or (is_plain and self.table.quantize != CALIBRATED)

    def _quantise(self, call: Call, at: int, transposed: bool, args: list[Any]) -> None:
        weight = (args[at].t() if transposed else args[at]).detach()
        if not self._can_round(call):
            stored = self._from_file(weight)
        elif "_blocks" in call.operator:
            quantiser = Quantiser("int4", self.table.group_size or GROUP_SIZE)
            stored = rounded_again(weight, quantiser, int(str(call.quantised).removeprefix("int")))
        else:
            groups = args[8] if weight.dim() > 2 and args[6] else None
            stored = rounded_again(weight, Quantiser("int8"), transposed_groups=groups)
        args[at] = (stored.t() if transposed else stored).to(weight.dtype)

    def _from_file(self, matrix: torch.Tensor) -> torch.Tensor:
        """A matrix that the file's is no rounding of stays as it is, so that its layer diverges."""
        stored = stored_rows(self._matrices, matrix)
        if stored is None:
            return matrix
        values = torch.from_numpy(stored.read(0, stored.rows))
        calibrated = self.table.quantize == CALIBRATED
        return values if is_rounding_of(values, matrix, stored.bits, calibrated) else matrix


def _renamed(item: Any, prefix: str) -> Any:
    module = item.module and without_prefix(item.module, prefix)
    return dataclasses.replace(item, module=module)


class _EagerPass:
    def __init__(
        self,
        evaluation: SteppedEvaluation,
        calls: Sequence[Node],
        handles: Mapping[tuple[int, int], Handles],
        outputs: list[Any],
    ) -> None:
        self._evaluation, self._calls, self._handles = evaluation, calls, handles
        self._outputs = outputs
        self._graphs = {place[0]: calls[at].graph for place, each in handles.items() for at in each}
        self._scope: SteppedEvaluation | None = None
        """The evaluation of the running delegate's graph, which may be one turn of a loop."""

    def values(self, stop: Stop) -> Mapping[Handles, np.ndarray]:
        if not stop.calls:
            graph = self._graphs.get(stop.delegate)
            self._scope = graph and self._evaluation.enter(graph, stop.delegate)
        wanted = {
            at for index in stop.values for at in self._handles.get((stop.delegate, index), ())
        }
        scope = self._scope
        found = {at: scope.value(self._calls[at]) for at in sorted(wanted)} if scope else {}
        return {(at,): as_array(value) for at, value in found.items() if value is not None}

    def replace(self, stop: Stop, values: Mapping[int, np.ndarray]) -> None:
        for index, array in values.items():
            assert self._scope
            node = self._calls[self._handles[stop.delegate, index][-1]]
            self._scope.replace(node, as_tensor(array))

    def outputs(self) -> list[np.ndarray]:
        values = (self._evaluation.value(r) if isinstance(r, Node) else r for r in self._outputs)
        return [as_array(value) for value in values]
