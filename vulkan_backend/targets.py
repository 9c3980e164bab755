"""The targets by name, and the default one, which writes for `runtime_shim`."""

from collections.abc import Collection, Sequence

import torch
from torch.fx import Graph, Node

from serialization.vk.graph import VkGraph
from vulkan_backend import passes
from vulkan_backend.compat import sizes
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.emit.parts import store_in_parts
from vulkan_backend.frontend.checks import name_layers
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.ir.graph import IrGraph, IrTensor
from vulkan_backend.ir.paging import Spill
from vulkan_backend.options import Options
from vulkan_backend.partition.target import Target
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.stock.naming import prefix_own_forms
from vulkan_backend.stock.target import StockTarget


class ShimTarget(Target):
    is_ours = True

    def prepare(self, graph: Graph) -> None:
        if self.options.debug_info:
            name_layers(graph)

    def refusal(self, node: Node) -> str | None:
        if limit := self.options.buffer_limit:
            for value in nodes.leaves(nodes.example([node, *node.all_input_nodes])):
                if (
                    isinstance(value, torch.Tensor)
                    and (sizes.bounds(value.numel())[1] or 0) > limit
                ):
                    return "a tensor is past buffer_limit"
        return None

    def passes(self, graph: IrGraph, float32: Float32Values) -> list[tuple[IrTensor, Quantised]]:
        return passes.run(graph, self.options, float32)

    def divide(self, graph: IrGraph, tables: Collection[str]) -> None:
        store_in_parts(graph, tables)

    def build(
        self, graph: IrGraph, sources: Sequence[Node]
    ) -> tuple[VkGraph, list[HashedConstant]]:
        built, blobs = builder.build(graph, self.hashes)
        prefix_own_forms(built, builder.chain(graph), sources)
        return built, blobs


def target_for(options: Options, spill: Spill | None = None) -> Target:
    return (StockTarget if options.target == "stock" else ShimTarget)(options, Hashes(spill))
