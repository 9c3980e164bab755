"""target="stock": files that ExecuTorch's C++ runtime runs too."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from torch.fx import Graph, Node

from serialization.errors import ExportError
from serialization.extras.conditions import in_names
from serialization.extras.metadata import MethodInfo
from serialization.stock.calls import GUARDED
from serialization.vk.graph import VkGraph
from vulkan_backend import passes
from vulkan_backend.emit import builder
from vulkan_backend.emit.blob import HashedConstant
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature
from vulkan_backend.ir.constant import identity
from vulkan_backend.ir.graph import IrGraph, IrTensor
from vulkan_backend.partition.stages import Selection, assign_stages
from vulkan_backend.partition.target import Target
from vulkan_backend.passes.attention import fuse_attention
from vulkan_backend.passes.cleanup import remove_dead_code
from vulkan_backend.passes.half import lower_bfloat16
from vulkan_backend.passes.logarithms import stabilise_logarithms
from vulkan_backend.passes.rotary import fuse_rotary
from vulkan_backend.passes.routing import route_products
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.quantise.convolutions import quantise_convolutions
from vulkan_backend.quantise.torchao_weights import look_up_codes, lower_torchao_convolutions
from vulkan_backend.stock import support
from vulkan_backend.stock.kv_cache import use_own_caches
from vulkan_backend.stock.legalise import fuse_clamps, legalise
from vulkan_backend.stock.narrow_integers import wrap_operands
from vulkan_backend.stock.placement import place, plan_memory

# These passes write operators that the C++ runtime does not have.
_SKIPPED = (
    *(fuse_attention, fuse_rotary, route_products, lower_bfloat16, stabilise_logarithms),
    *(quantise_convolutions, lower_torchao_convolutions, look_up_codes),
)


class StockTarget(Target):
    def prepare(self, graph: Graph) -> None:
        wrap_operands(graph)

    def refusal(self, node: Node) -> str | None:
        return support.refusal(node, self.options)

    def passes(self, graph: IrGraph, float32: Float32Values) -> list[tuple[IrTensor, Quantised]]:
        use_own_caches(graph)
        return passes.run(graph, self.options, float32, _SKIPPED)

    def build(
        self, graph: IrGraph, sources: Sequence[Node]
    ) -> tuple[VkGraph, list[HashedConstant]]:
        options = self.options
        legalise(graph, options)
        remove_dead_code(graph)
        if not options.is_guarded:
            fuse_clamps(graph)
        place(graph, options)
        built, blobs = builder.build(graph, self.hashes)
        if options.plan_memory:
            plan_memory(built)
        if options.is_guarded:
            built.values.append(GUARDED)
        return built, blobs

    def refusals(
        self, graph: Graph, weights: Collection[Node], refused: Collection[Node]
    ) -> tuple[dict[Node, str], set[Node]]:
        return support.refusals(graph, self.options, weights, refused)

    def check_buffers(
        self,
        signatures: Mapping[str, FxSignature],
        names: Mapping[Hashable, str],
        host_written: Collection[str] = (),
    ) -> None:
        """In the C++ runtime, each delegate and each method has its own mutable buffers."""

        def shared(methods: str, name: str) -> ExportError:
            return ExportError(
                f"{methods} share the mutable buffer '{name}', but the stock runtime would give "
                "each its own copy; use one method, or pass the state in and out"
            )

        owners: dict[Hashable, str] = {}
        for method, signature in signatures.items():
            for node, weight in signature.weights.items():
                key = identity(weight.tensor)
                touched = key in names and (node.users or node in signature.updates)
                if touched and owners.setdefault(key, method) != method:
                    raise shared(f"methods '{owners[key]}' and '{method}'", names[key])
        if host_written:
            raise shared("two methods", min(host_written))

    def can_own(self, buffer: Node) -> bool:
        """C++ cannot prepack more than four axes."""
        return bool(nodes.example(buffer).dim() <= 4)

    def owned_buffers(
        self, buffers: list[Node], signature: FxSignature, constants: Collection[Node]
    ) -> list[Node]:
        if not buffers:
            return []
        stages = assign_stages(buffers[0].graph, constants, Selection(self))

        def stays_in_one_partition(buffer: Node) -> bool:
            """Otherwise the host holds the buffer, and passes it in."""
            update = signature.updates.get(buffer)
            if update is None or update.op != "call_function" or not self.can_own(buffer):
                return False
            touching = [update, *buffer.users]
            places = {stages.stage[node] for node in touching}
            return all(map(stages.on_gpu, touching)) and len(places) == 1

        return list(filter(stays_in_one_partition, buffers))

    def notes(self, methods: Mapping[str, MethodInfo]) -> Iterator[str]:
        """The C++ runtime reads none of vkpte's metadata, so its callers must do more."""
        for method, info in methods.items():
            for item in info.inputs:
                if item.default:
                    yield (
                        f"C++ callers must pass '{item.name}' to {method}, for only runtime_shim "
                        f"fills it in; its default is all {item.default.fill:g}"
                    )
        for method, info in methods.items():
            names = [item.name for item in info.inputs]
            if texts := [in_names(text, names) for text in info.conditions]:
                yield f"C++ callers of {method} must see to it that {' and '.join(texts)}"
