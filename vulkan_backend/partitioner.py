"""The partitioner for ExecuTorch's own entry points: it tags nodes, and ExecuTorch cuts."""

import copy
import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from serialization.errors import InputError, UnsupportedError
from serialization.operator_table import OPERATORS
from vulkan_backend.backend import BackendId
from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.executorch_api import (
    DelegationSpec,
    Partitioner,
    PartitionResult,
    alignment_spec,
)
from vulkan_backend.frontend.checks import ASSERTIONS, CHECK_RULES, insert_checks
from vulkan_backend.frontend.decompose import kept_operators
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature, read_signature, user_inputs
from vulkan_backend.options import TEXTURE_LIMITS, Options
from vulkan_backend.partition.findings import Findings, SeenBuffers, observe_by_source
from vulkan_backend.partition.float64 import is_float64, keep_scalars_wide
from vulkan_backend.partition.stages import Selection, assign_stages, is_gpu, is_size
from vulkan_backend.targets import target_for

_TAG = "delegation_tag"

_SWITCHES = (
    *("force_fp16", "require_dynamic_shapes", "skip_bool_tensors", "skip_memory_planning"),
    *("small_texture_limits", "downcast_64_bit", "alias_buffer_mutations"),
)
_LIMITS = ("texture_limits", "buffer_limit")
_ALWAYS_ON = {
    "downcast_64_bit": "the GPU always holds 64-bit tensors in 32 bits",
    "alias_buffer_mutations": "a buffer always stays on the GPU when it can",
}


class VulkanPartitioner(Partitioner):
    """Delegates every call that the operator table accepts.

    Pass it to `to_edge_transform_and_lower` or `to_backend`. The arguments are `export()`'s, and
    the three of ExecuTorch's own partitioner. As there, `compile_options` may come first.
    """

    def __init__(
        self,
        precision: str | Mapping[str, Any] | None = "fp32",
        target: str = "shim",
        *,
        quantize: str | None = None,
        group_size: int | None = None,
        fast_math: bool = False,
        debug_info: bool = True,
        compile_options: Mapping[str, Any] | None = None,
        operator_blocklist: Iterable[Any] | None = None,
        operator_allowlist: Iterable[Any] | None = None,
    ) -> None:
        super().__init__()
        if precision is None or isinstance(precision, Mapping):
            if precision is not None and compile_options is not None:
                raise InputError("compile_options is given twice, by position and by name")
            compile_options = compile_options if precision is None else precision
            precision = "fp32"
        if not isinstance(target, str):
            raise InputError("the second argument is the target; give operator_blocklist by name")
        options = Options(
            precision,
            quantize,
            group_size,
            target=target,
            fast_math=bool(fast_math),
            debug_info=bool(debug_info),
        )
        lists = operator_blocklist, operator_allowlist
        self._selection = read_selection(options, compile_options, *lists)
        self._observed: dict[str, Float32Values] = {}
        self._buffers = SeenBuffers()

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Secures what ExecuTorch's own passes would lose: checks, and float64's constants."""
        program, target = exported_program, self._selection.target
        calls = nodes.all_calls(program.graph_module)
        targets = {node.target for node in calls} if target.keeps_checks else set()
        if hidden := targets.intersection(CHECK_RULES):
            program = program.run_decompositions({op: CHECK_RULES[op] for op in hidden})
        elif targets.isdisjoint(ASSERTIONS) and not any(map(is_float64, calls)):
            return program
        module = nodes.copy_module(program.graph_module)
        for part in nodes.graph_modules(module):
            if target.keeps_checks:
                insert_checks(part.graph)
                part.graph.eliminate_dead_code()
                target.prepare(part.graph)
            keep_scalars_wide(part.graph)
            part.recompile()
        signature = copy.deepcopy(program.graph_signature)
        return programs.with_graph(
            program, module, signature, program.state_dict, program.constants
        )

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        self._buffers.add(_method_key(ep), ep)
        if ep.example_inputs is not None and self._selection.target.options.precision == "fp16":
            # By the time it calls `partition`, ExecuTorch has dropped the examples and the weights.
            self._observed[_method_key(ep)] = observe_by_source(ep)
        # No per-node filter: with one, ExecuTorch traces attention twice and its strides differ.
        kept = kept_operators(ep.graph_module, self._selection.refusal)
        return [op for op in kept if not op.is_view], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        signature = read_signature(exported_program)
        constants = signature.weights.keys() - signature.updates.keys()
        tags: list[str] = []
        for index, module in enumerate(nodes.graph_modules(exported_program.graph_module)):
            tags += _tag_calls(module.graph, constants, self._selection, f"vkpte_{index}")
        for node, weight in signature.weights.items():
            is_narrow = weight.tensor.dtype != torch.float64
            if node in signature.updates and not (
                is_narrow and self._selection.target.can_own(node)
            ):
                node.meta["et_init_buffer"] = True
            elif node in signature.updates:
                _tag_state(node, signature)
            else:
                _tag_constant(node)
        options = self._selection.target.options
        observed = self._observed.get(_method_key(exported_program), Float32Values())
        findings = Findings.of(exported_program, observed, options)
        on_host = {node for node in signature.weights if _is_on_host(node, signature)}
        findings.buffers = self._buffers.use(
            _method_key(exported_program), exported_program, on_host
        )
        specs = [*options.to_specs(), *findings.to_specs(), alignment_spec()]
        spec = DelegationSpec(BackendId(), specs)
        return PartitionResult(exported_program, dict.fromkeys(tags, spec))


def _method_key(program: ExportedProgram) -> str:
    """Tells one method from another, before and after ExecuTorch has transformed it."""
    return str((nodes.example(user_inputs(program)), program.graph_signature.parameters))


def _tag_calls(
    graph: Graph, constants: Collection[Node], selection: Selection, prefix: str
) -> list[str]:
    stages = assign_stages(graph, constants, selection)
    stage = dict(stages.stage)
    # A tag cannot put a floating node in several partitions, so it joins its first user.
    for node in reversed(graph.nodes):
        if node in stages.folded and any(n.op == "call_function" for n in node.all_input_nodes):
            # It must fold, so it stays with the calls that make its constants.
            stage[node] = 1
        elif node in stages.floating:
            wanted = {stage[user] for user in node.users}
            shared_host_size = is_size(node) and not is_gpu(stage[node]) and len(wanted) > 1
            if wanted and not shared_host_size:
                stage[node] = min(wanted)
    # ExecuTorch cannot cut out a partition with no result, so the host runs one that only checks.
    read = {stage[node] for node in graph.nodes if any(stage[u] != stage[node] for u in node.users)}
    delegated = sorted(filter(is_gpu, read))
    for node in graph.nodes:
        if stage[node] in delegated:
            node.meta[_TAG] = f"{prefix}_{stage[node]}"
    return [f"{prefix}_{number}" for number in delegated]


def _is_on_host(weight: Node, signature: FxSignature) -> bool:
    if weight in signature.updates:
        return _TAG not in weight.meta
    return any(_TAG not in node.meta for node in (weight, *weight.users)) and bool(weight.users)


def _tag_constant(node: Node) -> None:
    tags = [user.meta.get(_TAG) for user in node.users]
    # ExecuTorch gives each user of a shared constant a copy, but not inside a list argument.
    in_list = any(
        isinstance(arg, list | tuple) and any(item is node for item in arg)
        for user in node.users
        for arg in user.args
    )
    if any(tags) and not (in_list and len(set(tags)) > 1):
        node.meta[_TAG] = next(filter(None, tags))


def _tag_state(node: Node, signature: FxSignature) -> None:
    """ExecuTorch lets a delegate own a buffer only if nothing outside sees it or its update."""
    update = signature.updates[node]
    tag = update.meta.get(_TAG) if update.op == "call_function" else None
    touching = [*node.users, *(user for user in update.users if user.op != "output")]
    returned = [*signature.outputs, *signature.updates.values()].count(update) > 1
    if tag and node.users and not returned and all(n.meta.get(_TAG) == tag for n in touching):
        node.meta[_TAG] = tag
    else:
        node.meta["et_init_buffer"] = True


def read_selection(
    options: Options, compile_options: Any, blocklist: Any, allowlist: Any
) -> Selection:
    """Translate the arguments of ExecuTorch's own `VulkanPartitioner` into our options."""
    given = {} if compile_options is None else compile_options
    if not isinstance(given, Mapping):
        raise InputError(f"compile_options is a {type(given).__name__}; give a dict")
    for key, value in given.items():
        if key not in (*_SWITCHES, *_LIMITS):
            known = ", ".join(sorted((*_SWITCHES, *_LIMITS)))
            raise UnsupportedError(
                f"the compile option {key!r} is not implemented; these are: {known}"
            )
        if key in _SWITCHES and type(value) is not bool:
            raise InputError(f"the compile option {key!r} is {value!r}; give True or False")
        if key in _ALWAYS_ON and not value:
            raise UnsupportedError(f"{key}=False is not implemented: {_ALWAYS_ON[key]}")
    # Every delegated call follows dynamic shapes, and the default texture limits are the small
    # ones, so `require_dynamic_shapes` and `small_texture_limits` hold already.
    options = replace(
        options,
        precision="fp16" if given.get("force_fp16") else options.precision,
        texture_limits=given.get("texture_limits", TEXTURE_LIMITS),
        buffer_limit=given.get("buffer_limit"),
        plan_memory=not given.get("skip_memory_planning"),
    )
    return Selection(
        target_for(options),
        _names("operator_blocklist", () if blocklist is None else blocklist),
        None if allowlist is None else _names("operator_allowlist", allowlist),
        given.get("skip_bool_tensors", False),
    )


def _names(what: str, entries: Any) -> frozenset[str]:
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise InputError(f"{what} is a {type(entries).__name__}; give a list of operators")
    return frozenset(_name(what, entry) for entry in entries)


def _name(what: str, entry: Any) -> str:
    op = entry
    if isinstance(entry, str):
        if entry in OPERATORS:
            return entry
        op = functools.reduce(lambda at, part: getattr(at, part, None), entry.split("."), torch.ops)
    if (op := schemas.as_overload(op)) is None:
        raise InputError(
            f"{what} holds {entry!r}, which is no operator overload; give one such as "
            "torch.ops.aten.add.Tensor, its edge twin, or the name 'aten.add.Tensor'"
        )
    return nodes.overload_name(op)
