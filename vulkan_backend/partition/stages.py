"""Cut a graph into stages that alternate between host and GPU, in time linear in its size.

Even stages run on the host, and each odd stage is one partition. Every node takes the earliest
stage of its kind that follows its inputs, which gives the fewest partitions and no cycles.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from serialization.operator_table import family
from serialization.vk.operator_names import CHECK
from vulkan_backend.fx import nodes
from vulkan_backend.partition.selection import Selection


@dataclass
class Stages:
    stage: dict[Node, int] = field(default_factory=dict)
    """For a floating node, the earliest stage at which its inputs exist."""
    floating: set[Node] = field(default_factory=set)
    """Size arithmetic and functions of constants: cheap, and placed wherever they are needed."""
    refusals: dict[Node, str] = field(default_factory=dict)
    folded: set[Node] = field(default_factory=set)
    """Functions of constants that the target has no kernel for, so export must compute them."""

    def on_gpu(self, node: Node) -> bool:
        return node not in self.floating and is_gpu(self.stage[node])


def is_gpu(stage: int) -> bool:
    return stage % 2 == 1


def next_gpu(stage: int) -> int:
    return stage | 1


def is_size(node: Node) -> bool:
    return node.op == "call_function" and family(nodes.operator_name(node)) == "Size"


def assign_stages(graph: Graph, constants: Collection[Node], selection: Selection) -> Stages:
    stages = Stages()
    stages.refusals, stages.folded = selection.refusals(graph, constants)
    taken: set[Node] = set()
    for node in graph.nodes:
        if nodes.is_getitem(node):
            if node.args[0] in taken:
                taken.add(node)
        elif node.op == "call_function" and node not in stages.refusals:
            taken.add(node)

    for node in graph.nodes:
        inputs = node.all_input_nodes
        earliest = max((stages.stage[source] for source in inputs), default=0)
        if node not in taken:
            stages.stage[node] = earliest + 1 if is_gpu(earliest) else earliest
        elif is_size(node) or (
            nodes.operator_name(node) != CHECK
            and all(source in constants or source in stages.floating for source in inputs)
            and all(user in taken and not is_size(user) for user in node.users)
        ):
            stages.floating.add(node)
            stages.stage[node] = earliest
        else:
            stages.stage[node] = next_gpu(earliest)
    return stages
