"""The ExecuTorch backend that compiles the partitions which `VulkanPartitioner` tags."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch.export import ExportedProgram

from serialization.debug_info import CALIBRATED, DebugInfo
from serialization.errors import ExportError
from serialization.extras.conditions import GRAPH_PREFIX, in_names, is_tie
from serialization.extras.metadata import METADATA_PREFIX, InputInfo, Metadata
from serialization.vk import delegate_blob
from serialization.vk.graph import HOST_BUFFER_PREFIX
from vulkan_backend.compat.executorch_api import (
    BackendDetails,
    CompileSpec,
    PreprocessResult,
    attached,
    named_data,
)
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.emit.blob import HashedConstant
from vulkan_backend.emit.provenance import describe_method
from vulkan_backend.frontend.aliases import refuse_overlaps
from vulkan_backend.frontend.half_ranges import share_states
from vulkan_backend.frontend.interface import input_names
from vulkan_backend.frontend.size_conditions import size_conditions
from vulkan_backend.fx import nodes
from vulkan_backend.fx.reader import Partition
from vulkan_backend.fx.signature import FxSignature, read_signature, state_names, with_tied_names
from vulkan_backend.options import Options
from vulkan_backend.partition.batch import Batch, Findings
from vulkan_backend.partition.compiler import compile_partition
from vulkan_backend.partition.shared_buffers import written_by_hosts
from vulkan_backend.partition.stages import Selection
from vulkan_backend.partition.target import Target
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

    def __new__(cls, text: str = delegate_blob.BACKEND_ID) -> "BackendId":
        return super().__new__(cls, text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackendId) or other == VkpteBackend.__name__

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(VkpteBackend.__name__)


BACKEND_ID = BackendId()
"""For `to_backend(BACKEND_ID, program, [])`, which lowers a whole edge program."""


def _compile_all(
    jobs: Sequence[tuple[ExportedProgram, list[CompileSpec], str | None]],
) -> list[PreprocessResult]:
    """All methods at once, because a buffer that one mutates is state in the others too."""
    refuse_overlaps((method or "forward", program) for program, _, method in jobs)
    signatures = [read_signature(program) for program, _, _ in jobs]
    findings = [attached(specs) or _unpartitioned(program, specs) for program, specs, _ in jobs]
    owned = state_names(signatures)
    uses = (each.buffers for each in findings)
    from_hosts = written_by_hosts(list(zip(signatures, uses, strict=True)), owned)
    names = owned | from_hosts
    # Whatever a host writes, a delegate that holds it can see only under the buffer's name.
    needed = {*from_hosts.values()}
    needed |= {name for each in findings for name in each.buffers.host_writes} & {*owned.values()}
    methods: dict[str, FxSignature] = {}
    for (_, _, method), signature, found in zip(jobs, signatures, findings, strict=True):
        found.name = method or found.name
        methods.setdefault(found.name, FxSignature()).weights |= signature.weights
    batches = dict.fromkeys(each.batch for each in findings)
    with quiet(), torch.no_grad():
        targets = {batch: target_for(batch.planned_options()) for batch in batches}
    for target in targets.values():
        target.check_buffers(methods, names, needed)
    share_states(zip((each.float32 for each in findings), signatures, strict=True), names)
    remarks = [HOST_BUFFER_PREFIX + name for name in sorted(needed)]
    return [
        _compile(program, method, found, targets[found.batch], names, remarks)
        for (program, _, method), found in zip(jobs, findings, strict=True)
    ]


def _unpartitioned(program: ExportedProgram, specs: list[CompileSpec]) -> Findings:
    """For a program that comes whole, so that nothing has seen yet whether the GPU can run it."""
    options, remedy = Options.from_specs(specs), "lower the model with VulkanPartitioner"
    refusals, _ = Selection(target_for(options)).refusals(
        program.graph, read_signature(program).weights
    )
    for node, reason in refusals.items():
        raise ExportError(
            f"{nodes.operator_name(node)} in {nodes.origin(node)} cannot run on the GPU "
            f"({reason}); {remedy}"
        )
    names = input_names(program)
    for text in size_conditions(program, list(map(InputInfo, names))):
        if not is_tie(text):
            raise ExportError(
                f"the module was traced only for {in_names(text, names)}, which a part of a larger "
                f"model cannot check; {remedy}"
            )
    return Findings(Batch(options))


def _compile(
    program: ExportedProgram,
    method: str | None,
    findings: Findings,
    target: Target,
    names: Mapping[Hashable, str],
    remarks: list[str],
) -> PreprocessResult:
    signature, graph, options = read_signature(program), program.graph, target.options
    partition = Partition(
        calls=[node for node in graph.nodes if node.op == "call_function"],
        inputs=[n for n in graph.find_nodes(op="placeholder") if n not in signature.weights],
        outputs=signature.outputs,
        updates=signature.updates,
    )
    tag = findings.batch.weights

    def describe(blobs: Sequence[HashedConstant]) -> list[str]:
        weights: dict[str, list[str]] = {}
        for blob in blobs:
            weights.setdefault(blob.key, []).extend(blob.constant.names)
        metadata = Metadata(
            {"": findings.info} if findings.info else {},
            with_tied_names(weights, [signature]),
            data_files=[f"{tag}.ptd"] if tag else [],
            int8_activations=options.int8_activations,
        )
        conditions = (GRAPH_PREFIX + text for text in findings.conditions)
        return [*conditions, *remarks, METADATA_PREFIX + metadata.to_bytes().decode()]

    compiled = compile_partition(
        partition, signature.weights, names, target, findings.float32, describe
    )
    findings.partitions.append(compiled)
    objects = []
    if options.debug_info:
        described = describe_method(method, partition.calls, [compiled.provenance])
        kind = CALIBRATED if findings.batch.calibration else options.quantize
        objects.append(DebugInfo([described], kind, options.group_size).to_bytes())
    handles = compiled.debug_handles(len(graph.output_node().args[0]))
    return PreprocessResult(compiled.payload, handles, named_data(compiled.blobs, objects, tag))
