"""The partitioner for ExecuTorch's own entry points: it tags nodes, and ExecuTorch cuts."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from serialization.errors import ExportError, InputError, UnsupportedError
from serialization.extras.metadata import InputInfo, MethodInfo
from serialization.operator_table import OPERATORS
from vulkan_backend.backend import BACKEND_ID
from vulkan_backend.compat import programs, schemas
from vulkan_backend.compat.executorch_api import (
    DelegationSpec,
    Partitioner,
    PartitionResult,
    alignment_spec,
    attach,
)
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.frontend.complex_numbers import real_constant
from vulkan_backend.frontend.decompose import kept_operators
from vulkan_backend.frontend.half_ranges import find_float32_values
from vulkan_backend.frontend.interface import describe, input_names
from vulkan_backend.frontend.predicted_sizes import (
    MAX_PREDICTED_SIZE,
    bound_predicted_sizes,
    checked_bound,
)
from vulkan_backend.frontend.size_conditions import size_conditions
from vulkan_backend.fx import nodes
from vulkan_backend.fx.failures import export_step
from vulkan_backend.fx.signature import FxSignature, read_signature
from vulkan_backend.fx.user_operators import decomposition_rules
from vulkan_backend.options import TEXTURE_LIMITS, Options
from vulkan_backend.partition.batch import Batch, Findings
from vulkan_backend.partition.float64 import keep_scalars_wide
from vulkan_backend.partition.lowering import cpu_call, decomposed, flat_examples, ready_to_cut
from vulkan_backend.partition.stages import Selection, Stages, assign_stages, is_gpu, is_size
from vulkan_backend.partition.target import Target
from vulkan_backend.quantise.calibration import ModelPlan
from vulkan_backend.quantise.samples import Calibration
from vulkan_backend.report import LoweringReport, lowering_report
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
    `weights` is the name of the .ptd that `write_tensor_data_to_file` then writes.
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
        cache_precision: str | None = None,
        bits: float | None = None,
        calibration: Any = None,
        exact: bool = False,
        decompositions: Mapping[Any, Callable[..., Any]] | None = None,
        weights: str | None = None,
        max_predicted_size: int = MAX_PREDICTED_SIZE,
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
            cache_precision=cache_precision,
            bits=bits,
            exact=bool(exact),
        )
        lists = operator_blocklist, operator_allowlist
        self._selection = read_selection(options, compile_options, *lists)
        self._rules = decomposition_rules(decompositions)
        self._calibration = Calibration.of(calibration, options.quantize)
        self._weights = None if weights is None else _file_stem(weights)
        self._max_predicted_size = checked_bound(max_predicted_size)
        self._batch = self._new_batch()

    @property
    def report(self) -> LoweringReport:
        """What the last lowering did. Its CPU calls include those that other partitioners took."""
        batch, methods = self._batch, self._batch.methods
        if not methods:
            raise InputError("there is no report until the partitioner has lowered a model")
        report = lowering_report(
            [partition for each in methods for partition in each.partitions],
            batch.options,
            batch.plan or ModelPlan(),
            {each.name: each.float32 for each in methods},
            (each.name for each in methods),
            (replace(call, method=each.name) for each in methods for call in each.cpu_operators),
        )
        return replace(report, notes=(*batch.notes, *report.notes))

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Takes the program through `export()`'s own steps, up to where that cuts it."""
        if self._batch.is_cut:
            self._batch = self._new_batch()
        batch, target = self._batch, self._selection.target
        with quiet(), torch.no_grad(), export_step("decompose the model"):
            program = exported_program
            if target.takes_data_sizes:
                program, notes = bound_predicted_sizes(program, self._max_predicted_size)
                batch.notes += notes
            program = decomposed(program, target, self._rules, self._selection)
            findings = batch.add(_described(exported_program), program, has_weights=True)
            batch.buffers.add(findings.key, program)
            if batch.options.precision == "fp16":
                findings.float32 = find_float32_values(program, program.example_inputs)
            return _for_executorch(program, target, findings)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], None]:
        if self._batch.is_cut:  # ExecuTorch asks again, and refuses any of these that is left.
            return [], None
        # No per-node filter: with one, ExecuTorch traces attention twice and its strides differ.
        kept = kept_operators(ep.graph_module, self._selection.refusal)
        return [op for op in kept if not op.is_view], None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        findings = self._findings(exported_program)
        signature = read_signature(exported_program)
        constants = signature.weights.keys() - signature.updates.keys()
        selection = replace(self._selection, wide=set(findings.marked(exported_program, "int64")))
        tags: list[str] = []
        for index, module in enumerate(nodes.graph_modules(exported_program.graph_module)):
            stages = assign_stages(module.graph, constants, selection)
            tags += _tag_calls(module.graph, stages, f"vkpte_{index}")
            calls = (cpu_call(*refusal, findings.name) for refusal in stages.refusals.items())
            findings.cpu_operators += filter(None, calls)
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
        on_host = {node for node in signature.weights if _is_on_host(node, signature)}
        findings.buffers = self._batch.buffers.use(findings.key, exported_program, on_host)
        specs = [*self._batch.options.to_specs(), attach(alignment_spec(), findings)]
        spec = DelegationSpec(BACKEND_ID, specs)
        return PartitionResult(exported_program, dict.fromkeys(tags, spec))

    def _new_batch(self) -> Batch:
        return Batch(self._selection.target.options, self._calibration, self._weights)

    def _findings(self, program: ExportedProgram) -> Findings:
        """Those of the method that this edge program was made from, by the names it has now."""
        if self._batch.plan is not None:
            self._batch = self._new_batch()
        batch = self._batch
        batch.is_cut = True
        if not (findings := batch.find(program)):
            if self._rules and nodes.all_calls(program.graph_module):
                raise InputError(
                    "ExecuTorch lets a partitioner apply decompositions only in "
                    "to_edge_transform_and_lower"
                )
            findings = batch.add(_described(program), program, has_weights=False)
        inputs = list(map(InputInfo, input_names(program)))
        findings.conditions = size_conditions(program, inputs)
        if batch.options.precision == "fp16":
            seen, values = findings.float32, find_float32_values(program, None)
            values.wide |= {node.name for node in findings.marked(program, "wide")}
            values.exact |= {node.name for node in findings.marked(program, "exact")}
            values.weights |= seen.weights
            findings.float32 = replace(
                values, problem=(seen if findings.program else values).problem
            )
        return findings


def _described(program: ExportedProgram) -> MethodInfo:
    try:
        return describe(program)
    except ExportError:  # ExecuTorch itself allows a size with no bound, on the CPU.
        return MethodInfo(list(map(InputInfo, input_names(program))))


def _for_executorch(
    program: ExportedProgram, target: Target, findings: Findings
) -> ExportedProgram:
    """The program as `export()` would cut it, with marks for what only real values show."""
    module = ready_to_cut(program, target)
    signature = read_signature(program, module.graph)
    state_dict, constants = dict(program.state_dict), dict(program.constants)
    tensors = {n: w.tensor for n, w in signature.weights.items() if n not in signature.updates}
    for node in (node for node, tensor in tensors.items() if tensor.is_complex()):
        name, pairs = signature.weights[node].name, real_constant(node, tensors[node])
        if isinstance(tensors[node], torch.nn.Parameter):
            pairs = torch.nn.Parameter(pairs, requires_grad=False)
        tensors[node] = (state_dict if name in state_dict else constants)[name] = pairs
    examples = flat_examples(program, module.graph, signature.weights)
    marks = {"wide": findings.float32.wide, "exact": findings.float32.exact}
    marks["int64"] = {node.name for node in target.wide_calls(module.graph, examples, tensors)}
    for part in nodes.graph_modules(module):
        keep_scalars_wide(part.graph)
        part.recompile()
    findings.mark(nodes.all_calls(module), marks)
    specs = copy.deepcopy(program.graph_signature)
    for spec, result in zip(specs.output_specs, module.graph.output_node().args[0], strict=True):
        if isinstance(result, Node):
            spec.arg = replace(spec.arg, name=result.name)
    return programs.with_graph(program, module, specs, state_dict, constants)


def _file_stem(given: Any) -> str:
    if (
        not isinstance(given, str)
        or not (stem := given.removesuffix(".ptd"))
        or set(stem) & {*"/\\:\0"}
    ):
        raise InputError(
            f"weights is {given!r}; give a plain file name, and its folder to "
            "write_tensor_data_to_file"
        )
    return stem


def _tag_calls(graph: Graph, stages: Stages, prefix: str) -> list[str]:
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
        target := target_for(options),
        _names("operator_blocklist", () if blocklist is None else blocklist),
        None if allowlist is None else _names("operator_allowlist", allowlist),
        given.get("skip_bool_tensors", False),
        target.takes_data_sizes,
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
