"""Lower one method: compile its partitions, and leave a small program for the host."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from serialization.errors import ExportError
from serialization.extras.metadata import CpuOperator
from serialization.pte.host_operators import OWN_FUNCTIONS
from vulkan_backend.compat import executorch_api, own_operators, pytree, schemas
from vulkan_backend.frontend import rewrites
from vulkan_backend.frontend.checks import is_check
from vulkan_backend.frontend.complex_numbers import real_constant
from vulkan_backend.frontend.decompose import decompose
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.frontend.loops import is_loop_marker
from vulkan_backend.fx import nodes
from vulkan_backend.fx.failures import written_call
from vulkan_backend.fx.reader import Partition
from vulkan_backend.fx.signature import FxSignature, FxWeight, read_signature
from vulkan_backend.fx.support import value_refusal
from vulkan_backend.fx.user_operators import places
from vulkan_backend.ir.constant import identity
from vulkan_backend.partition.compiler import Compiled, compile_partition
from vulkan_backend.partition.float64 import keep_scalars_wide
from vulkan_backend.partition.splice import Splicer
from vulkan_backend.partition.stages import Selection
from vulkan_backend.partition.target import Target


@dataclass
class Lowered:
    """`module` returns the updates of `signature.updates`, then the method's own outputs."""

    module: GraphModule
    signature: FxSignature
    partitions: list[Compiled] = field(default_factory=list)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    calls: list[Node] = field(default_factory=list)
    """Every call of the method before it was cut, each with its debug handle."""


def lower(
    method: str,
    program: ExportedProgram,
    state_names: Mapping[Hashable, str],
    target: Target,
    float32: Float32Values,
    annotate: Callable[[FxWeight], FxWeight],
) -> Lowered:
    """`annotate` adds to a weight what only a look at all methods shows."""
    return _Lowering(method, state_names, target, float32).lower(program, annotate)


def decomposed(
    program: ExportedProgram, target: Target, rules: Mapping[Any, Any], selection: Any = None
) -> ExportedProgram:
    """The program in the operators that the target runs. `rules` are the user's own."""
    selection = selection or Selection(target, data_sizes=target.takes_data_sizes)
    return decompose(program, selection.refusal, target.decompositions(program) | dict(rules))


def prepared(program: ExportedProgram, target: Target) -> GraphModule:
    """Our own copy of a decomposed program's graph, with debug handles, simplified."""
    module = nodes.copy_module(program.graph_module)
    nodes.assign_debug_handles(module)
    for part in reversed(nodes.graph_modules(module)):
        rewrites.simplify(part, all_complex=target.lowers_all_complex, checks=target.keeps_checks)
    return module


def ready_to_cut(program: ExportedProgram, target: Target) -> GraphModule:
    module = prepared(program, target)
    for part in nodes.graph_modules(module):
        target.prepare(part.graph)
    target.rewrite_loops(module)
    return module


def flat_examples(
    program: ExportedProgram, graph: Graph, weights: Collection[Node]
) -> dict[Node, Any]:
    """The example inputs by their nodes in `graph`, which is a copy of the program's."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in weights]
    return dict(zip(inputs, pytree.tree_leaves(program.example_inputs or ()), strict=False))


class _Lowering:
    def __init__(
        self,
        method: str,
        state_names: Mapping[Hashable, str],
        target: Target,
        float32: Float32Values,
    ) -> None:
        self.method, self.state_names, self.target = method, state_names, target
        self.float32 = float32
        self.wide: set[Node] = set()
        self.partitions: list[Compiled] = []
        self.cpu_operators: list[CpuOperator] = []

    def lower(self, program: ExportedProgram, annotate: Callable[[FxWeight], FxWeight]) -> Lowered:
        module = ready_to_cut(program, self.target)
        signature, calls = read_signature(program, module.graph), nodes.all_calls(module)

        weights = {node: annotate(weight) for node, weight in signature.weights.items()}
        mutable = [n for n, w in weights.items() if identity(w.tensor) in self.state_names]
        for node, weight in weights.items():
            if weight.tensor.is_complex() and node not in mutable and not weight.replaceable_as:
                weights[node] = replace(weight, tensor=real_constant(node, weight.tensor))
        constants = {node: weights[node] for node in weights if node not in mutable}
        examples = flat_examples(program, module.graph, weights)
        tensors = {node: weight.tensor for node, weight in constants.items()}
        self.wide = self.target.wide_calls(module.graph, examples, tensors)
        narrow = {node for node in weights if weights[node].tensor.dtype != torch.float64}
        on_gpu = [n for n in mutable if n in narrow and not value_refusal(nodes.example(n))]
        on_gpu = self.target.owned_buffers(on_gpu, signature, constants)
        states = {node: signature.updates.pop(node, None) for node in on_gpu}
        output = module.graph.output_node()
        output.args = ((*signature.updates.values(), *signature.outputs),)
        for node in constants:
            rewrites.copy_for_host(node, [output] if output in node.users else [])
        for node, update in states.items():
            if update in mutable:
                # Read it before any write-back: the two buffers may be in different partitions.
                states[node] = rewrites.clone(update)
        for node in on_gpu:
            rewrites.copy_for_host(node, rewrites.host_readers(node))

        host, copies = self._splice(module, weights, constants, states)
        for node, weight in weights.items():
            if weight.replaceable_as and copies[node].users:
                raise ExportError(
                    f"{weight.replaceable_as[0]!r} cannot be replaceable, because "
                    f"{nodes.operator_name(next(iter(copies[node].users)))} reads it on the CPU"
                )
        results = list(host.graph.output_node().args[0])
        host_signature = FxSignature(
            {copies[node]: weight for node, weight in weights.items()},
            {copies[node]: results.pop(0) for node in signature.updates},
            results,
        )
        for node in mutable:
            name = self.state_names[identity(weights[node].tensor)]
            host_signature.weights[copies[node]] = replace(weights[node], name=name, mutable=True)
        return Lowered(host, host_signature, self.partitions, self.cpu_operators, calls)

    def _splice(
        self,
        module: GraphModule,
        weights: Mapping[Node, FxWeight],
        constants: Mapping[Node, FxWeight],
        states: Mapping[Node, Node | None],
    ) -> tuple[GraphModule, dict[Node, Node]]:
        def compile_(partition: Partition) -> bytes:
            compiled = compile_partition(
                partition, weights, self.state_names, self.target, self.float32
            )
            self.partitions.append(compiled)
            return compiled.payload

        bodies: dict[str, GraphModule] = {}
        for node in module.graph.nodes:
            if schemas.is_control_flow(node.target):
                bodies |= self._lower_bodies(module, node, constants)
        splicer = Splicer(
            module.graph,
            constants,
            states,
            Selection(self.target, data_sizes=self.target.takes_data_sizes, wide=self.wide),
        )
        for node, reason in splicer.stages.refusals.items():
            self._note_cpu_call(node, reason)
        host = splicer.splice(bodies, compile_)
        keep_scalars_wide(host.graph)
        host.recompile()
        return host, splicer.copies

    def _lower_bodies(
        self, module: GraphModule, node: Node, constants: Mapping[Node, FxWeight]
    ) -> dict[str, GraphModule]:
        """Lower a branch or a loop. Its last argument lists its bodies' last placeholders."""
        if node.target.name() == "with_effects":
            raise ExportError(
                f"{written_call(node)} has a side effect, such as raising an error, which a .pte "
                "cannot hold; leave it out, or give export() its decompositions="
            )
        if node.target.name() not in ("cond", "map_impl", "scan"):
            raise ExportError(
                f"{node.target.name()} in {nodes.origin(node)} cannot be written to a .pte; "
                "its control flow is cond, map and scan, and for runtime_shim, while_loop"
            )
        operands = list(node.args[-1])
        bodies, slots = {}, []
        for source in node.all_input_nodes:
            if source.op == "get_attr":
                body = getattr(module, source.target)
                inner = {
                    placeholder: constants[operand]
                    for placeholder, operand in zip(_last(body, operands), operands, strict=True)
                    if operand in constants
                }
                bodies[source.target], _ = self._splice(body, inner, inner, {})
                slots.append(_last(bodies[source.target], operands))
        # The delegates inside now hold their own weights, so the host need not pass them.
        kept = []
        for operand, *placeholders in zip(operands, *slots, strict=True):
            if operand in constants and not any(each.users for each in placeholders):
                for each in placeholders:
                    each.graph.erase_node(each)
            else:
                kept.append(operand)
        node.args = (*node.args[:-1], type(node.args[-1])(kept))
        for body in bodies.values():
            body.recompile()
        return bodies

    def _note_cpu_call(self, node: Node, reason: str) -> None:
        if not (call := cpu_call(node, reason, self.method)):
            return
        if not _has_own_kernel(op := nodes.overload(node)):
            self.target.check_cpu_call(node, reason)
        if not executorch_api.can_emit(op):
            raise ExportError(
                f"{written_call(node)} cannot run on the GPU ({reason}), and a .pte cannot call "
                f"{call.operator} on the CPU, since it has no out= variant; give export() its "
                "decompositions="
            )
        self.cpu_operators.append(call)


def cpu_call(node: Node, reason: str, method: str) -> CpuOperator | None:
    """The record of a call that stays on the CPU, or None if it needs no kernel there."""
    op, values = nodes.overload(node), nodes.leaves(nodes.example(node))
    if (
        op is None
        or is_loop_marker(node)
        or is_check(node)
        or not any(map(torch.is_tensor, values))
    ):
        return None
    if _has_own_kernel(op) and not executorch_api.can_emit(op):
        own_operators.define_out_variant(op)
    return CpuOperator(nodes.operator_name(node), reason, method, nodes.origin(node).module)


def _has_own_kernel(op: Any) -> bool:
    """Whether the runtime calls a function of ours or a user's for it, and not torch."""
    namespace, base, _ = schemas.name_parts(op)
    return places.get(op) == "cpu" or f"{namespace}::{base}" in OWN_FUNCTIONS


def _last(body: GraphModule, operands: list[Any]) -> list[Node]:
    placeholders = [node for node in body.graph.nodes if node.op == "placeholder"]
    return placeholders[len(placeholders) - len(operands) :]
