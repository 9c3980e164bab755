"""What export asks of the runtime that a file is written for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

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

    The other methods' defaults add no call of the runtime's own, and restrict nothing.
    """

    options: Options
    hashes: Hashes = field(default_factory=Hashes)
    takes_data_sizes: ClassVar[bool] = False
    """Whether a delegate may be given sizes that depend on data."""
    has_variants: ClassVar[bool] = False
    """Whether the runtime checks conditions on sizes, and picks a graph by them."""
    keeps_checks: ClassVar[bool] = False
    """Whether the runtime has `vkpte.check`, for the model's own assertions."""
    lowers_all_complex: ClassVar[bool] = False
    """Whether complex inputs and FFTs become pairs of reals too, and not only the graph's own."""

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

    def tracing(self) -> AbstractContextManager[object]:
        """Keeps whole, while a model is traced, the layers that the runtime runs whole."""
        return nullcontext()

    def decompositions(self, program: ExportedProgram) -> dict[Any, Any]:
        """The rules, by operator, that lead to calls which only this runtime has."""
        return {}

    def rewrite_loops(self, module: GraphModule) -> None:
        """Write each `while_loop` in a form that the runtime's host can run."""
        return

    def wide_calls(
        self, graph: Graph, examples: Mapping[Node, Any], constants: Mapping[Node, Any]
    ) -> set[Node]:
        """The calls to leave on the CPU because their integers may pass the device's."""
        return set()

    def check_cpu_call(self, node: Node, reason: str) -> None:
        """Raise if the runtime would refuse this call, which has no function of ours or a user's.

        `reason` says why the GPU does not take it.
        """
        return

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
        self,
        signatures: Mapping[str, FxSignature],
        names: Mapping[Hashable, str],
        host_written: Collection[str] = (),
    ) -> None:
        """Raise if the methods share their mutable buffers in a way that the runtime cannot.

        `host_written` names those that one method's host writes and another's delegate holds.
        """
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
