"""Build the host's graph: the original one, with each GPU stage replaced by a delegate call.

ExecuTorch's own lowering can do this from tags, but it traces the whole graph again for each of
its passes, copies a weight that two partitions use, and cannot leave state in several delegates.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from vulkan_backend.compat.executorch_api import executorch_call_delegate, lowered_module
from vulkan_backend.fx import nodes
from vulkan_backend.fx.reader import Partition
from vulkan_backend.fx.signature import FxWeight
from vulkan_backend.partition.stages import Selection, Stages, assign_stages, is_size, next_gpu


class Splicer:
    """Cuts one graph. `states` maps each buffer that the GPU owns to its update, or to None."""

    def __init__(
        self,
        graph: Graph,
        constants: Mapping[Node, FxWeight],
        states: Mapping[Node, Node | None],
        selection: Selection,
    ) -> None:
        self.graph = graph
        self.stages: Stages = assign_stages(graph, constants, selection)
        self.partitions = self._cut(constants.keys() | states.keys(), states)
        self.host = Graph()
        self.copies: dict[Node, Node] = {}

    def splice(
        self, attributes: Mapping[str, Any], compile_: Callable[[Partition], bytes]
    ) -> GraphModule:
        """The host's module. `attributes` holds the bodies of its control flow."""
        root = dict(attributes)
        by_stage: dict[int, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if node.op == "placeholder":
                self._on_host(node)
            elif node.op != "output" and self._stays_on_host(node):
                by_stage[self.stages.stage[node]].append(node)
        for stage in sorted({*by_stage, *self.partitions}):
            for node in by_stage[stage]:
                self._on_host(node)
            if stage in self.partitions:
                name, partition = f"lowered_module_{stage // 2}", self.partitions[stage]
                root[name] = lowered_module(compile_(partition), nodes.example(partition.outputs))
                self._call_delegate(name, partition)
        self._on_host(self.graph.output_node())
        return GraphModule(root, self.host)

    def _stays_on_host(self, node: Node) -> bool:
        return node not in self.stages.floating and not self.stages.on_gpu(node)

    def _cut(self, owned: set[Node], states: Mapping[Node, Node | None]) -> dict[int, Partition]:
        stage = self.stages.stage
        members: dict[int, list[Node]] = defaultdict(list)
        for node in filter(self.stages.on_gpu, self.graph.nodes):
            members[stage[node]].append(node)
        updates: dict[int, dict[Node, Node]] = defaultdict(dict)
        for buffer, update in states.items():
            if update is not None:
                # The write-back comes after every read of the old value.
                updates[next_gpu(max(stage[n] for n in (update, *buffer.users)))][buffer] = update

        position = {node: index for index, node in enumerate(self.graph.nodes)}
        partitions = {}
        for number in sorted({*members, *updates}):
            calls, inputs = self._cone(members[number], list(updates[number].values()), owned)
            partitions[number] = Partition(
                sorted(calls, key=position.__getitem__),
                sorted(inputs, key=position.__getitem__),
                [],
                updates[number],
            )
        seen = self._seen_by_host([node for p in partitions.values() for node in p.inputs])
        for number, partition in partitions.items():
            partition.outputs = [node for node in members[number] if node in seen]
        return partitions

    def _cone(
        self, members: list[Node], updates: list[Node], owned: set[Node]
    ) -> tuple[set[Node], set[Node]]:
        """A partition's calls, with its own copy of the floating ones, and its inputs."""
        calls, inputs, size_reads = set(members), set(), set()
        pending = [*updates, *(source for node in members for source in node.all_input_nodes)]
        while pending:
            node = pending.pop()
            if node in calls or node in owned:
                continue
            if node not in self.stages.floating:
                inputs.add(node)
            elif node.target is torch.ops.aten.sym_size.int:
                size_reads.add(node)
            else:
                calls.add(node)
                pending += node.all_input_nodes
        # A tensor is not sent to the GPU only for its size to be read there.
        for node in size_reads:
            tensor = node.args[0]
            (calls if tensor in calls or tensor in inputs or tensor in owned else inputs).add(node)
        return calls, inputs

    def _seen_by_host(self, delegate_inputs: list[Node]) -> set[Node]:
        host = filter(self._stays_on_host, self.graph.nodes)
        pending = [*delegate_inputs, *(source for node in host for source in node.all_input_nodes)]
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in seen and is_size(node):
                pending += node.all_input_nodes
            seen.add(node)
        return seen

    def _on_host(self, node: Node) -> Node:
        if node not in self.copies:
            self.copies[node] = self.host.node_copy(node, self._on_host)
        return self.copies[node]

    def _call_delegate(self, name: str, partition: Partition) -> None:
        args = [self._on_host(node) for node in partition.inputs]
        call = self.host.call_function(executorch_call_delegate, (self.host.get_attr(name), *args))
        call.meta = {"val": nodes.example(partition.outputs)}
        for index, node in enumerate(partition.outputs):
            item = self.host.call_function(operator.getitem, (call, index))
            item.meta = {"val": nodes.example(node)}
            self.copies[node] = item
