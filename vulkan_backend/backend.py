"""The ExecuTorch backend that compiles the partitions which `VulkanPartitioner` tags."""

from collections.abc import Hashable, Mapping

from torch.export import ExportedProgram

from serialization.debug_info import DebugInfo
from serialization.delegate_blob import BACKEND_ID
from vulkan_backend.compiler import compile_partition
from vulkan_backend.executorch_api import (
    BackendDetails,
    CompileSpec,
    PreprocessResult,
    named_data,
)
from vulkan_backend.options import Options
from vulkan_backend.provenance import describe_method
from vulkan_backend.reader import Partition
from vulkan_backend.signature import read_signature, state_names


class VkpteBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        # The default is a deep copy of every weight. We only read the program.
        return edge_program

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        return _compile(edge_program, compile_specs, state_names([read_signature(edge_program)]))

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        # A buffer that one method mutates is state in the methods that only read it, too.
        names = state_names(read_signature(p) for each in edge_programs.values() for p in each)
        return {
            method: [
                _compile(program, specs, names, method)
                for program, specs in zip(programs, compile_specs[method], strict=True)
            ]
            for method, programs in edge_programs.items()
        }


class BackendId(str):
    """Is written as "VulkanBackend", but compares as our class's name.

    ExecuTorch finds a backend by comparing the id with class names, and the stock backend's class
    is called VulkanBackend. Sharing that name would let import order decide who compiles.
    """

    def __new__(cls, text: str = BACKEND_ID) -> "BackendId":
        return super().__new__(cls, text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackendId) or other == VkpteBackend.__name__

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(VkpteBackend.__name__)


def _compile(
    program: ExportedProgram,
    specs: list[CompileSpec],
    names: Mapping[Hashable, str],
    method: str | None = None,
) -> PreprocessResult:
    signature, graph = read_signature(program), program.graph
    partition = Partition(
        calls=[node for node in graph.nodes if node.op == "call_function"],
        inputs=[n for n in graph.find_nodes(op="placeholder") if n not in signature.weights],
        outputs=signature.outputs,
        updates=signature.updates,
    )
    options = Options.from_specs(specs)
    compiled = compile_partition(partition, signature.weights, names, options)
    objects = []
    if options.debug_info:
        described = describe_method(method, partition.calls, [compiled.provenance])
        objects.append(DebugInfo([described], options.quantize, options.group_size).to_bytes())
    data = named_data(compiled.blobs, objects)
    return PreprocessResult(compiled.payload, compiled.debug_handles(), data)
