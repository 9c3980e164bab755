"""The targets by name, and the default one, which writes for `runtime_shim`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from serialization.errors import ExportError
from serialization.pte.host_operators import TORCH_NAMESPACES, is_tensor_operator
from serialization.vk.graph import VkGraph
from vulkan_backend import passes
from vulkan_backend.compat import executorch_api, schemas, sizes
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.emit.parts import store_in_parts
from vulkan_backend.frontend import recurrent
from vulkan_backend.frontend.checks import name_layers
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.frontend.simplifying.data_sizes import mask_rules
from vulkan_backend.frontend.simplifying.loops import rewrite_loops
from vulkan_backend.fx import nodes
from vulkan_backend.fx.user_operators import places
from vulkan_backend.ir.graph import IrGraph, IrTensor
from vulkan_backend.ir.paging import Spill
from vulkan_backend.options import Options
from vulkan_backend.partition.target import Target
from vulkan_backend.partition.wide_integers import wide_calls
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.stock.naming import prefix_own_forms
from vulkan_backend.stock.target import StockTarget


class ShimTarget(Target):
    takes_data_sizes = keeps_checks = lowers_all_complex = True

    def tracing(self) -> AbstractContextManager[object]:
        return recurrent.kept_recurrent()

    def decompositions(self, program: ExportedProgram) -> dict[Any, Any]:
        called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
        layers = {op: rule for op, rule in recurrent.RULES.items() if op in called}
        return mask_rules(program) | layers

    def rewrite_loops(self, module: GraphModule) -> None:
        rewrite_loops(module)

    def wide_calls(
        self, graph: Graph, examples: Mapping[Node, Any], constants: Mapping[Node, Any]
    ) -> set[Node]:
        return wide_calls(graph, examples, constants)

    def check_cpu_call(self, node: Node, reason: str) -> None:
        op = nodes.overload(node)
        namespace, base, _ = schemas.name_parts(op)
        call = f"{nodes.operator_name(node)} in {nodes.origin(node)}"
        if op in places:
            raise ExportError(f"{call} is registered for the GPU, but {reason}")
        if namespace not in TORCH_NAMESPACES:
            raise ExportError(
                f"{call} is not one of PyTorch's own operators, so the runtime would refuse it; "
                "give export() its decompositions=, or use vulkan_backend.register_operator"
            )
        # A call that no file can hold is refused for that, on every target.
        if executorch_api.can_emit(op) and not is_tensor_operator(base, *schemas.types(op)):
            raise ExportError(
                f"{call} cannot run on the GPU ({reason}), and the runtime would refuse it on the "
                "CPU, where only plain tensor operators run; give export() its decompositions="
            )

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
