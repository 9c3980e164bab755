"""Decomposes a large program by tracing each kind of call once, and not all of it again.

A model repeats its layers, so thousands of calls are of some dozens of kinds. For a Llama of 30
layers, that is a second's work where torch needs twenty. This takes only programs whose writes are
easy to follow, and leaves the rest to torch.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export import graph_signature as gs
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.retrace import drop_final_copies
from vulkan_backend.fx import nodes

Tracer = Callable[[Callable[..., Any], list[Any]], GraphModule]
"""Gives the functional, decomposed graph of a function on some examples."""


class _Unsuited(Exception):
    """The program needs torch's own tracing."""


def decompose_by_templates(
    program: ExportedProgram, is_final: Callable[[Node], bool], trace: Tracer
) -> ExportedProgram | None:
    """The decomposed program, or None if it needs torch's own tracing."""
    signature, weights = program.graph_signature, (program.state_dict | program.constants).values()
    if any(type(w) not in (torch.Tensor, torch.nn.Parameter) for w in weights):
        return None
    if any(spec.kind != gs.OutputKind.USER_OUTPUT for spec in signature.output_specs):
        return None
    try:
        return _Rewriter(program, is_final, trace).rewrite()
    except _Unsuited:
        return None


class _Rewriter:
    def __init__(
        self, program: ExportedProgram, is_final: Callable[[Node], bool], trace: Tracer
    ) -> None:
        self._program, self._is_final, self._trace = program, is_final, trace
        self._graph = Graph()
        self._templates: dict[Hashable, GraphModule] = {}
        self._live: dict[Node, Any] = {}
        """The new value of each old node that is still to be read. A write changes it."""
        self._buffers: dict[Node, tuple[str, Node]] = {}
        self._sizes: dict[str, Node] = {}

    def rewrite(self) -> ExportedProgram:
        program, buffers = self._program, self._program.graph_signature.inputs_to_buffers
        *body, output = program.graph.nodes
        last_use = {source: node for node in program.graph.nodes for source in node.all_input_nodes}
        for node in body:
            if _needs_torch(node):
                raise _Unsuited
            self._live[node] = self._value(node)
            if node.name in buffers:
                self._buffers[node] = buffers[node.name], self._live[node]
            for source in node.all_input_nodes:
                if last_use[source] is node and source not in self._buffers:
                    del self._live[source]

        updates = {
            name: self._live[old]
            for old, (name, initial) in self._buffers.items()
            if self._live[old] is not initial
        }
        results = map_arg(output.args[0], self._live.__getitem__)
        if not set(updates.values()).isdisjoint(results):
            raise _Unsuited
        self._graph.output((*updates.values(), *results))
        signature = copy.deepcopy(program.graph_signature)
        for spec, result in zip(signature.output_specs, results, strict=True):
            spec.arg.name = result.name if isinstance(result, Node) else spec.arg.name
        signature.output_specs[:0] = [
            gs.OutputSpec(gs.OutputKind.BUFFER_MUTATION, gs.TensorArgument(value.name), name)
            for name, value in updates.items()
        ]
        module = GraphModule({}, self._graph)
        module.meta.update(program.graph_module.meta)
        module.graph.eliminate_dead_code()
        drop_final_copies(module, signature)
        return programs.with_graph(
            program, module, signature, program.state_dict, program.constants
        )

    def _value(self, node: Node) -> Any:
        if nodes.is_getitem(node) and isinstance(many := self._live[node.all_input_nodes[0]], list):
            return many[node.args[1]]
        op = nodes.overload(node)
        if op is None or (not schemas.written_parameters(op) and self._is_final(node)):
            if node.op == "call_function" and schemas.is_control_flow(node.target):
                raise _Unsuited
            return self._copied(node, self._live.__getitem__, node)
        sources = [self._live[source] for source in node.all_input_nodes]
        if not all(isinstance(source, Node) for source in sources):
            raise _Unsuited
        result = self._inline(self._template(node, op, sources), sources, node)
        if written := schemas.written_parameters(op):
            if list(written) != ["self"] or not isinstance(result, Node):
                raise _Unsuited
            self._overwrite(sources[0], result)
        return result

    def _copied(self, node: Node, replace: Callable[[Node], Any], origin: Node) -> Node:
        """A size that has been computed is not computed again."""
        size = str(value) if isinstance(value := nodes.example(node), torch.SymInt) else ""
        if size in self._sizes and node.op != "placeholder":
            return self._sizes[size]
        new = self._graph.node_copy(node, replace)
        if node.op != "placeholder":
            new.meta = programs.meta_of_piece(origin, node)
        if size:
            self._sizes.setdefault(size, new)
        return new

    def _template(self, node: Node, op: Any, sources: list[Node]) -> GraphModule:
        olds, examples = node.all_input_nodes, nodes.example(sources)
        written = map_aggregate(
            (node.args, node.kwargs), lambda a: (olds.index(a),) if isinstance(a, Node) else a
        )
        key = op, repr(written), *map(_described, examples)
        if key not in self._templates:

            def call(*values: Any) -> Any:
                given = dict(zip(olds, values, strict=True))
                args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
                return op(*args, **kwargs)

            try:
                template = self._templates[key] = self._trace(call, examples)
            except Exception:  # torch's own tracing will say what is wrong, if anything is.
                raise _Unsuited from None
            if any(map(_needs_torch, template.graph.nodes)):
                raise _Unsuited
        return self._templates[key]

    def _inline(self, template: GraphModule, sources: list[Node], origin: Node) -> Any:
        placeholders = template.graph.find_nodes(op="placeholder")
        made: dict[Node, Any] = dict(zip(placeholders, sources, strict=True))
        for piece in template.graph.nodes:
            if piece.op == "call_function":
                made[piece] = self._copied(piece, made.__getitem__, origin)
        result = map_arg(template.graph.output_node().args[0], made.__getitem__)
        return list(result) if isinstance(result, list | tuple) else result

    def _overwrite(self, target: Node, value: Node) -> None:
        """Later readers get the new value. A write that a live view would see is too hard."""
        is_buffer = any(target is initial for _, initial in self._buffers.values())
        if _viewed(target) is not target or (target.op == "placeholder" and not is_buffer):
            raise _Unsuited
        for old, held in self._live.items():
            if held is target:
                self._live[old] = value
            elif old.users and any(_viewed(each) is target for each in nodes.leaves(held)):
                raise _Unsuited


def _needs_torch(node: Node) -> bool:
    """Whether it names a nested graph, or makes a size that depends on data."""
    return node.op == "get_attr" or bool(node.meta.get("unbacked_bindings"))


def _viewed(node: Any) -> Any:
    """The node whose memory this one is a view of, or else itself."""
    source = node.args[0] if isinstance(node, Node) and nodes.is_getitem(node) else node
    op = nodes.overload(source) if isinstance(source, Node) else None
    return _viewed(source.args[0]) if op and schemas.returns_alias(op) else node


def _described(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return repr(example)
    flags = example.is_conj(), example.is_neg()
    return str((example.dtype, example.shape, example.stride(), example.storage_offset(), flags))
