"""Everything that export uses of ExecuTorch."""

import hashlib
import io
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.traceback import NodeSource
from torch.utils._pytree import tree_leaves, tree_map_only

from serialization.segments import ALIGNMENT
from serialization.vk.delegate_blob import BACKEND_ID
from vulkan_backend.compat.own_operators import CHECK, CHECK_NUMBER
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.compat.schemas import as_overload, name_parts
from vulkan_backend.compat.sizes import at_largest, depends_on_data
from vulkan_backend.compat.versions import shortcut

with quiet():
    from executorch import exir
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig
    from executorch.exir import tensor as specs
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
    from executorch.exir.delegate import executorch_call_delegate
    from executorch.exir.dialects._ops import ops
    from executorch.exir.lowered_backend_module import LoweredBackendModule
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
    from executorch.exir.tensor import (
        TensorSpec,
        contiguous_stride_from_shape,
        dim_order_from_stride,
    )
    from executorch.exir.verification.verifier import EXIREdgeDialectVerifier

_FileBackedData = shortcut("executorch.exir._serialize._cord", "FileBackedData")
_CompileSpecT = shortcut(
    "executorch.exir._serialize.generated.executorch_flatbuffer.CompileSpec", "CompileSpecT"
)
_generate_edge_program = shortcut("executorch.exir.program._program", "_generate_edge_program")
_decomposition_table = shortcut("executorch.exir.tracer", "_default_decomposition_table")

_ALIGN, _pack = "align", _CompileSpecT and _CompileSpecT.Pack
_attached: dict[int, object] = {}
_FileLike: Any = _FileBackedData or object

__all__ = [
    "BackendDetails",
    "CompileSpec",
    "DelegationSpec",
    "PartitionResult",
    "Partitioner",
    "PreprocessResult",
    "executorch_call_delegate",
]

HOST_VERIFIER = EXIREdgeDialectVerifier(
    EdgeCompileConfig(_check_ir_validity=False), class_only=True
)
"""Accepts delegate calls, and operators outside Core ATen."""

for _check in CHECK, CHECK_NUMBER:  # Nothing reads their results, and yet they must stay.
    torch.fx.node.has_side_effect(getattr(ops.edge.vkpte, name_parts(_check)[1]).default)

_KEEP_LAYOUT = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


class _Hashed(Protocol):
    """Bytes that are known by their SHA256, and that are produced only when they are written."""

    key: str
    size: int
    head: bytes
    tag: str | None

    def write(self, file: IO[bytes]) -> None: ...


class _BlobData(_FileLike):
    """Streams a weight from the model's memory. It poses as a file, which the store accepts."""

    def __init__(self, blob: _Hashed) -> None:
        self._blob, self._finalizer = blob, None

    def __deepcopy__(self, memo: object) -> "_BlobData":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.to_bytes(),)

    def __len__(self) -> int:
        return self._blob.size

    def prefix(self, size: int) -> bytes:
        return (self._blob.head if size <= len(self._blob.head) else self.to_bytes())[:size]

    def sha256(self) -> bytes:
        return bytes.fromhex(self._blob.key)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        self._blob.write(buffer)
        return buffer.getvalue()

    def write_to_file(self, outfile: IO[bytes]) -> None:
        self._blob.write(outfile)


def named_data(blobs: Iterable[_Hashed], objects: Iterable[bytes], tag: str | None) -> Any:
    """The blobs in the form that `preprocess` returns them, without a copy if that can be.

    `tag` names the .ptd for those that have no tag of their own.
    """
    store = NamedDataStore()
    for blob in blobs:
        data = _BlobData(blob) if _FileBackedData else _BlobData(blob).to_bytes()
        store.add_named_data(blob.key, data, ALIGNMENT, blob.tag or tag)
    for content in objects:
        store.add_named_data(hashlib.sha256(content).hexdigest(), content, ALIGNMENT)
    return store.get_named_data_store_output()


def alignment_spec() -> CompileSpec:
    """An empty compile spec that makes the .pte's flatbuffer end on a 16-byte boundary.

    ExecuTorch aligns each blob relative to the first segment, which with `segment_alignment=1`
    starts where the flatbuffer ends. A flatbuffer is padded to its most strictly aligned part,
    and only the method that packs this spec gets to see the builder.
    """
    if _CompileSpecT:
        _CompileSpecT.Pack = _pack_aligned
    return CompileSpec(_ALIGN, b"")


def attach(spec: CompileSpec, value: object) -> CompileSpec:
    """Sends `value` to the backend with the spec, and not into the file with it."""
    _attached[id(spec)] = value
    weakref.finalize(spec, _attached.pop, id(spec))
    return spec


def attached(given: Iterable[CompileSpec]) -> Any:
    """What was attached to one of these specs, or None."""
    return next((_attached[id(spec)] for spec in given if id(spec) in _attached), None)


def _pack_aligned(spec: Any, builder: Any) -> Any:
    if spec.key == _ALIGN:
        builder.Prep(ALIGNMENT, 0)
    return _pack(spec, builder)


def core_decompositions() -> Any:
    """The decompositions that ExecuTorch applies on the way to the edge dialect."""
    return (_decomposition_table or torch.export.default_decompositions)()


class _Results:
    """A stand-in for a delegate's program, which ExecuTorch's passes run only for its shapes."""

    def __init__(self, examples: list[Any]) -> None:
        self.examples = examples
        self.graph = torch.fx.Graph()
        self.graph.output((None,) * len(examples))

    def module(self) -> Any:
        def fresh(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

        return lambda *_: tree_map_only(torch.Tensor, fresh, self.examples)


def lowered_module(payload: bytes, examples: list[Any]) -> torch.nn.Module:
    """The target of a delegate call whose results look like `examples`."""
    return LoweredBackendModule(_Results(examples), BACKEND_ID, payload, [])


def can_emit(op: Any) -> bool:
    """Whether a .pte can call this operator: its kernel calls are all to out variants."""
    namespace, name, overload = name_parts(op)
    packet = getattr(getattr(ops.edge, namespace), f"{name}_copy" if op.is_view else name)
    try:
        getattr(packet, overload).to_out_variant()
    except (RuntimeError, AssertionError):
        return False
    return True


def to_edge(program: ExportedProgram) -> ExportedProgram:
    """Bring an already decomposed program's CPU operators into the edge dialect."""
    for node in _all_nodes(program.graph_module):
        node.meta.setdefault("from_node", [NodeSource(node)])
        if node.target in _KEEP_LAYOUT and _is_permuted(node.meta["val"].stride()):
            node.update_kwarg("memory_format", torch.contiguous_format)
    handles = {_ancestor(n): n.meta.get("debug_handle") for n in _all_nodes(program.graph_module)}
    if _generate_edge_program:
        with _delegates_have_effects():
            edge = _generate_edge_program(EdgeCompileConfig(_check_ir_validity=False), program)
    else:
        # This traces once more, and must not decompose what has been kept whole.
        called = {as_overload(node.target) for node in _all_nodes(program.graph_module)}
        kept = [op for op in called if op and not op.is_view]
        config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=kept)
        with _delegates_have_effects():
            edge = exir.to_edge(program, compile_config=config).exported_program()
    # ExecuTorch has numbered the nodes anew.
    for node in _all_nodes(edge.graph_module):
        node.meta["debug_handle"] = handles.get(_ancestor(node))
    return edge


def _ancestor(node: torch.fx.Node) -> tuple[str, int] | None:
    """The traced node that this one stems from."""
    found, sources = None, node.meta.get("from_node")
    while sources:
        found, sources = (sources[-1].name, sources[-1].graph_id), sources[-1].from_node
    return found


class Emitted(NamedTuple):
    content: bytes
    handles: Mapping[str, Mapping[int, Any]]
    """The debug handles of each instruction, by the method's name."""


def emit(programs: Mapping[str, ExportedProgram], bound: Callable[[Any], object]) -> Emitted:
    """The .pte of programs whose delegates are already in place, without named data.

    `bound` sees each node after the last tracing, and may bound a size that depends on data.
    """

    class Sizing(ConstraintBasedSymShapeEvalPass):
        def call(self, module: Any) -> Any:
            for node in _all_nodes(module):
                bound(node)
            return super().call(module)

    edge = EdgeProgramManager(
        dict(programs), compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    config = ExecutorchBackendConfig(
        memory_planning_pass=_MemoryPlanning(),
        emit_mutable_buffer_names=True,
        sym_shape_eval_pass=Sizing(),
    )
    with _delegates_have_effects(), mock.patch.object(specs, "dim_order_from_stride", _dim_order):
        emitted = edge.to_executorch(config)
    return Emitted(bytes(emitted.buffer), emitted.debug_handle_map)


def save_etrecord(
    file: IO[bytes],
    program: ExportedProgram,
    inputs: list[Any] | None,
    instructions: Mapping[int, Any],
    delegates: Mapping[int, Mapping[int, tuple[int, ...]]],
) -> None:
    """Both maps go by instruction. The Inspector reads only a method that is named `forward`."""
    from executorch.devtools.etrecord import ETRecord

    calls = {at: {"name": BACKEND_ID, "delegate_map": each} for at, each in delegates.items()}
    ETRecord(
        edge_dialect_program=program,
        _debug_handle_map={"forward": {**instructions, **{at: [] for at in delegates}}},
        _delegate_map={"forward": calls},
        _instruction_id_to_num_outs_map={"forward": {}},
        _representative_inputs=inputs,
    ).save(file)


class _MemoryPlanning(MemoryPlanningPass):
    def run(self, graph_module: Any, graph_signature: Any = None) -> Any:
        _declare_in_rows(graph_module)
        try:
            return super().run(graph_module, graph_signature)
        except AssertionError as error:
            # A method that returns no tensor fails a check made after planning.
            if str(error) != "graph_output_allocated not set":
                raise
            return PassResult(graph_module, True)


def _declare_in_rows(module: Any) -> None:
    """Declare permuted results as row-major. A C++ kernel refuses them, or ignores their order."""
    for node in _all_nodes(module):
        for spec in tree_leaves(node.meta.get("spec")) if node.op == "call_function" else ():
            if isinstance(spec, TensorSpec) and not spec.const and _is_permuted(spec.stride):
                spec.stride = contiguous_stride_from_shape(spec.shape)
                spec.dim_order = tuple(range(len(spec.shape)))


def _all_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The nodes of the module and of the bodies of its control flow."""
    parts = (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _dim_order(strides: Any, *sizes: Any, **named: Any) -> Any:
    """ExecuTorch's own function cannot compare a stride that depends on data.

    From 1.6 on, it is given the sizes too.
    """

    def known(each: Any) -> Any:
        if each is None:
            return None
        return tuple(at_largest(n) or 2**40 if depends_on_data(n) else n for n in each)

    return dim_order_from_stride(*map(known, (strides, *sizes)), **named)


def _is_permuted(strides: Any) -> bool:
    """Whether a layout is neither contiguous nor channels-last, the two that ExecuTorch knows.

    Tracing gives such layouts to `nonzero` and the FFTs, and to all that follows from them.
    """
    order = _dim_order(strides)
    return order not in (tuple(range(len(order))), (0, 2, 3, 1), (0, 2, 3, 4, 1))


@contextmanager
def _delegates_have_effects() -> Iterator[None]:
    """A delegate that only checks, or updates its state, has no users but must not be removed."""
    effects = torch.fx.node._side_effectful_functions
    added = {executorch_call_delegate} - effects
    effects |= added
    try:
        yield
    finally:
        effects -= added
