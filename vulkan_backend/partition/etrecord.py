"""The ETRecord of one method: the graph that ExecuTorch's Inspector holds an ETDump against."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from serialization import pte
from vulkan_backend.compat import executorch_api, programs
from vulkan_backend.compat.pytree import tree_leaves
from vulkan_backend.emit.handle_map import HandleMap, handle_map
from vulkan_backend.emit.provenance import debug_handle
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call
from vulkan_backend.partition.lowering import Lowered


def write_etrecord(
    file: IO[bytes],
    program: ExportedProgram,
    examples: Any,
    lowered: Lowered,
    method: pte.PteMethod,
    instruction_handles: Mapping[int, Any],
) -> None:
    """`program` is the decomposed one, and `method` is what it became."""
    module = nodes.copy_module(program.graph_module)
    nodes.assign_debug_handles(module)
    handles = _number_each_node(module)
    top = lowered.calls[0].graph if lowered.calls else None

    def handle_of(node: Node) -> int:
        """The Inspector does not look inside branches and loops."""
        return handles.get(node.name, 0) if node.graph is top else 0

    delegates: dict[int, HandleMap] = {}
    unclaimed = list(lowered.partitions)
    for position, step in enumerate(method.instructions):
        if isinstance(step, pte.DelegateCall):
            digest = method.delegates[step.delegate].blob.sha256()
            part = next(part for part in unclaimed if part.provenance.digest == digest)
            unclaimed = [other for other in unclaimed if other is not part]
            delegates[position] = handle_map(part.provenance, part.sources, handle_of)
    weights = dict(program.state_dict), dict(program.constants)
    record = programs.with_graph(program, module, _signature_for(module, program), *weights)
    inputs = [x.detach().clone() if torch.is_tensor(x) else x for x in tree_leaves(examples)]
    executorch_api.save_etrecord(
        file, record, inputs if examples else None, instruction_handles, delegates
    )


def _signature_for(module: GraphModule, program: ExportedProgram) -> Any:
    """Copying a graph renames the nodes that are named like Python's builtins, such as `input`."""
    signature = copy.deepcopy(program.graph_signature)
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    names = {s.arg.name: n.name for s, n in zip(signature.input_specs, inputs, strict=True)}
    for spec in signature.input_specs:
        spec.arg = replace(spec.arg, name=names[spec.arg.name])
    for spec, node in zip(signature.output_specs, outputs, strict=True):
        spec.arg = replace(spec.arg, name=node.name) if isinstance(node, Node) else spec.arg
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            spec.target = names[spec.target]
    return signature


def _number_each_node(module: GraphModule) -> dict[str, int]:
    """Give every node a handle of its own, so that each call can have a row. Returns them by name.

    An operation's last piece keeps the handle that the file has for it.
    """
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    fresh = itertools.count(1 + max(map(debug_handle, nodes.all_calls(module)), default=0))
    last = {debug_handle(node): node for node in calls}
    for node in calls:
        if last[debug_handle(node)] is not node:
            node.meta["debug_handle"] = next(fresh)
        if nodes.is_getitem(node) and torch.is_tensor(nodes.example(node)):
            # The Inspector skips both a call with several results and the node that picks one.
            readers = [user for user in node.users if user.op != "output"]
            alias = insert_call(node.next, torch.ops.aten.alias.default, node)
            alias.meta = dict(node.meta)
            for reader in readers:
                reader.replace_input_with(node, alias)
    module.recompile()
    return {node.name: debug_handle(node) for node in calls}
