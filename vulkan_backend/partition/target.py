"""What export asks of the runtime that a file is written for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch.fx import Graph, Node

from serialization.extras.metadata import MethodInfo
from serialization.vk.graph import VkGraph
from vulkan_backend.emit.blob import HashedConstant, Hashes
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature
from vulkan_backend.ir.graph import IrGraph, IrTensor
from vulkan_backend.options import Options
from vulkan_backend.quantise.blocks import Quantised


@dataclass(frozen=True)
class Target(ABC):
    """Export calls four hooks in this order: `prepare`, `refusal`, `passes` and `build`.

    The other methods have defaults that suit a runtime which restricts nothing.
    """

    options: Options
    hashes: Hashes = field(default_factory=Hashes)
    is_ours: ClassVar[bool] = False
    """Whether the runtime is `runtime_shim`: it plans by real sizes, and has loops."""

    @abstractmethod
    def prepare(self, graph: Graph) -> None:
        """Change export's own copy of an FX graph, before it is partitioned."""

    @abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why a call that the operator table accepts must stay on the CPU, or None."""

    @abstractmethod
    def passes(self, graph: IrGraph, float32: Float32Values) -> list[tuple[IrTensor, Quantised]]:
        """Fold, fuse, quantise and narrow one partition. Returns the weights that it quantised."""

    @abstractmethod
    def build(
        self, graph: IrGraph, sources: Sequence[Node]
    ) -> tuple[VkGraph, list[HashedConstant]]:
        """Encode the partition of the FX calls `sources`. `graph` is left as it was encoded."""

    def refusals(
        self, graph: Graph, weights: Collection[Node], refused: Collection[Node]
    ) -> tuple[dict[Node, str], set[Node]]:
        """`refusal` for each call that is not `refused` already, knowing which nodes are weights.

        Also returns the calls that are accepted only because export can compute them.
        """
        calls = (node for node in nodes.operator_calls(graph) if node not in refused)
        return {node: reason for node in calls if (reason := self.refusal(node))}, set()

    def divide(self, graph: IrGraph, tables: Collection[str]) -> None:
        """Store in parts what a run may need only part of: experts, and these embedding tables."""
        return

    def check_buffers(
        self, signatures: Mapping[str, FxSignature], names: Mapping[Hashable, str]
    ) -> None:
        """Raise if the methods share their mutable buffers in a way that the runtime cannot."""
        return

    def can_own(self, buffer: Node) -> bool:
        """Whether a delegate can keep this mutable buffer on the GPU between runs."""
        return True

    def owned_buffers(
        self, buffers: list[Node], signature: FxSignature, constants: Collection[Node]
    ) -> list[Node]:
        """Those of a method's mutable buffers that stay on the GPU once it is partitioned."""
        return buffers

    def notes(self, methods: Mapping[str, MethodInfo]) -> Iterator[str]:
        """What the report must tell those who call the file on this runtime."""
        return iter(())
