"""The ExecuTorch backend that compiles the partitions which `VulkanPartitioner` tags."""

from collections.abc import Hashable, Mapping, Sequence

from torch.export import ExportedProgram

from serialization.debug_info import DebugInfo
from serialization.extras.conditions import GRAPH_PREFIX
from serialization.vk.delegate_blob import BACKEND_ID
from serialization.vk.graph import HOST_BUFFER_PREFIX
from vulkan_backend.compat.executorch_api import (
    BackendDetails,
    CompileSpec,
    PreprocessResult,
    named_data,
)
from vulkan_backend.emit.provenance import describe_method
from vulkan_backend.frontend.aliases import refuse_overlaps
from vulkan_backend.frontend.half_ranges import share_states
from vulkan_backend.fx.reader import Partition
from vulkan_backend.fx.signature import FxSignature, read_signature, state_names
from vulkan_backend.options import Options
from vulkan_backend.partition.compiler import compile_partition
from vulkan_backend.partition.findings import Findings, written_by_hosts
from vulkan_backend.targets import target_for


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
        return _compile_all([(edge_program, compile_specs, None)])[0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        jobs = [
            (program, specs, method)
            for method, programs in edge_programs.items()
            for program, specs in zip(programs, compile_specs[method], strict=True)
        ]
        results = iter(_compile_all(jobs))
        return {method: [next(results) for _ in each] for method, each in edge_programs.items()}


class BackendId(str):
    """An id that is written as "VulkanBackend", but compares equal to our backend class's name.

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


def _compile_all(
    jobs: Sequence[tuple[ExportedProgram, list[CompileSpec], str | None]],
) -> list[PreprocessResult]:
    """All methods at once, because a buffer that one mutates is state in the others too."""
    refuse_overlaps((method or "forward", program) for program, _, method in jobs)
    signatures = [read_signature(program) for program, _, _ in jobs]
    findings = [Findings.from_specs(specs) for _, specs, _ in jobs]
    owned = state_names(signatures)
    uses = (each.buffers for each in findings)
    from_hosts = written_by_hosts(list(zip(signatures, uses, strict=True)), owned)
    names = owned | from_hosts
    # Whatever a host writes, a delegate that holds it can see only under the buffer's name.
    needed = {*from_hosts.values()}
    needed |= {name for each in findings for name in each.buffers.host_writes} & {*owned.values()}
    methods: dict[str, FxSignature] = {}
    for (_, _, method), signature in zip(jobs, signatures, strict=True):
        methods.setdefault(method or "forward", FxSignature()).weights |= signature.weights
    if jobs:
        target_for(Options.from_specs(jobs[0][1])).check_buffers(methods, names, needed)
    share_states(zip((each.float32 for each in findings), signatures, strict=True), names)
    remarks = [HOST_BUFFER_PREFIX + name for name in sorted(needed)]
    return [
        _compile(*job, found, names, remarks) for job, found in zip(jobs, findings, strict=True)
    ]


def _compile(
    program: ExportedProgram,
    specs: list[CompileSpec],
    method: str | None,
    findings: Findings,
    names: Mapping[Hashable, str],
    remarks: list[str],
) -> PreprocessResult:
    signature, graph = read_signature(program), program.graph
    partition = Partition(
        calls=[node for node in graph.nodes if node.op == "call_function"],
        inputs=[n for n in graph.find_nodes(op="placeholder") if n not in signature.weights],
        outputs=signature.outputs,
        updates=signature.updates,
    )
    options = Options.from_specs(specs)
    remarks = [*(GRAPH_PREFIX + text for text in findings.conditions), *remarks]
    compiled = compile_partition(
        partition, signature.weights, names, target_for(options), findings.float32, remarks
    )
    objects = []
    if options.debug_info:
        described = describe_method(method, partition.calls, [compiled.provenance])
        objects.append(DebugInfo([described], options.quantize, options.group_size).to_bytes())
    data = named_data(compiled.blobs, objects)
    handles = compiled.debug_handles(len(graph.output_node().args[0]))
    return PreprocessResult(compiled.payload, handles, data)
