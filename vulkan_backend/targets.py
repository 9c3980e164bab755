"""The targets by name, and the default one, which writes for `runtime_shim`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from serialization.errors import ExportError
from serialization.operator_table import base_name
from serialization.pte.host_operators import TORCH_NAMESPACES, is_tensor_operator
from serialization.rounding import round_up
from serialization.vk.graph import VkGraph
from serialization.vk.operator_names import BFLOAT16_BITS, JOINED
from vulkan_backend import passes
from vulkan_backend.compat import executorch_api, schemas, sizes
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.frontend import linear_systems, recurrent
from vulkan_backend.frontend.checks import name_layers
from vulkan_backend.frontend.data_sizes import mask_rules
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.frontend.loops import rewrite_loops
from vulkan_backend.fx import nodes
from vulkan_backend.fx.user_operators import places
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor
from vulkan_backend.ir.paging import Spill
from vulkan_backend.options import Options
from vulkan_backend.partition.target import Target
from vulkan_backend.partition.wide_integers import wide_calls
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.stock.support import prefix_own_forms
from vulkan_backend.stock.target import StockTarget

_LEAST_TABLE_BYTES = 4 << 20
_BLOCK_BYTES = 256 << 10
_MAX_BLOCKS = 512  # Under a budget, each is planned as a dispatch.
_ROW_STEP = 64  # Whole panels, at offsets that any device can bind.


class ShimTarget(Target):
    takes_data_sizes = has_variants = keeps_checks = lowers_all_complex = True

    def tracing(self) -> AbstractContextManager[object]:
        return recurrent.kept_recurrent()

    def decompositions(self, program: ExportedProgram) -> dict[Any, Any]:
        called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
        own = recurrent.RULES | linear_systems.RULES
        return mask_rules(program) | {op: rule for op, rule in own.items() if op in called}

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


def store_in_parts(graph: IrGraph, tables: Collection[str]) -> None:
    """Store each expert, and each block of a table's rows, under a key of its own.

    A runtime that is short of memory can then read and check only those that are used.

    `tables` names the weights that only embeddings read, in any method.
    """
    joined, calls = {}, []
    for weight, rows in dict(_divisible(graph, tables)).items():
        joined[weight] = weight.like()
        parts = IrTensor(weight.dtype, weight.shape, constant=weight.constant, part_rows=rows)
        calls.append(IrCall(JOINED, {"parts": parts}, [joined[weight]]))
    graph.substitute(joined)
    graph.calls = calls + graph.calls


def _divisible(graph: IrGraph, tables: Collection[str]) -> Iterator[tuple[IrTensor, int]]:
    """Each such weight, and how many rows a part has."""
    bits = {call.output: call.args["self"] for call in graph.calls if call.name == BFLOAT16_BITS}
    for call in graph.calls:
        kind, weight = base_name(call.name), call.args.get("weight")
        if not isinstance(weight, IrTensor):
            continue
        weight = bits.get(weight, weight)
        if len(weight.shape) != 2 or not weight.constant:
            continue
        rows, names = weight.shape[0], weight.constant.names
        is_table = kind.startswith("embedding") and names and set(names) <= set(tables)
        if kind.startswith("routed_linear"):
            yield weight, rows // call.args["experts"]
        elif is_table and weight.nbytes >= _LEAST_TABLE_BYTES:
            blocks = min(weight.nbytes // _BLOCK_BYTES, _MAX_BLOCKS)
            yield weight, round_up(-(-rows // blocks), _ROW_STEP)
