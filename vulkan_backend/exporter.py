"""`export()`: capture, decompose, lower, emit, write."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from serialization.debug_info import CALIBRATED, DEBUG_KEY, DebugInfo
from serialization.errors import InputError
from serialization.extras.metadata import METADATA_KEY, CpuOperator, Metadata
from serialization.io.atomic import AtomicGroup, check_target
from serialization.io.byte_range import ByteRange, StrPath
from serialization.pte import PteFile
from serialization.pte.file_set import split_into_shards, write_files
from serialization.pte.reader import read_pte
from serialization.segments import Entry
from serialization.stock.verdict import stock_verdict
from vulkan_backend.compat import executorch_api
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.emit.host_program import host_program
from vulkan_backend.emit.named_data import NamedData
from vulkan_backend.emit.provenance import describe_method
from vulkan_backend.frontend.aliases import refuse_replaced_views
from vulkan_backend.frontend.capture import as_arguments, without_traps
from vulkan_backend.frontend.data_sizes import bound_new_size
from vulkan_backend.frontend.declared_sizes import takes
from vulkan_backend.frontend.half_ranges import Float32Values, find_float32_values, share_states
from vulkan_backend.frontend.methods import Frontend, Traced
from vulkan_backend.frontend.predicted_sizes import MAX_PREDICTED_SIZE, checked_bound
from vulkan_backend.fx.failures import export_step
from vulkan_backend.fx.signature import (
    FxWeight,
    Replaceable,
    changing_weights,
    embedding_tables,
    read_signature,
    replaceable_names,
    state_names,
    with_tied_names,
)
from vulkan_backend.fx.user_operators import decomposition_rules
from vulkan_backend.ir.constant import identity
from vulkan_backend.ir.paging import Spill
from vulkan_backend.options import Options
from vulkan_backend.partition.compiler import Compiled
from vulkan_backend.partition.etrecord import write_etrecord
from vulkan_backend.partition.lowering import Lowered, decomposed, lower
from vulkan_backend.partition.target import Target
from vulkan_backend.quantise.calibration import ModelPlan, plan_model
from vulkan_backend.quantise.pt2e import is_quantised
from vulkan_backend.quantise.quantiser import RoundedOnce
from vulkan_backend.quantise.samples import Calibration
from vulkan_backend.report import ExportReport, lowering_report, training_notes
from vulkan_backend.targets import target_for


def export(
    model: Any,
    example_inputs: Any,
    path: StrPath,
    *,
    dynamic_shapes: Any = None,
    weights: StrPath | None = None,
    shard_bytes: int | None = None,
    precision: str = "fp32",
    quantize: str | None = None,
    group_size: int | None = None,
    target: str = "shim",
    fast_math: bool = False,
    objects: Mapping[str, Any] | None = None,
    debug_info: bool = True,
    cache_precision: str | None = None,
    replaceable: Replaceable = (),
    bits: float | None = None,
    calibration: Any = None,
    exact: bool = False,
    on_stage: Callable[[str], object] | None = None,
    etrecord: StrPath | Mapping[str, StrPath] | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    max_predicted_size: int = MAX_PREDICTED_SIZE,
) -> ExportReport:
    """Write `model` to the .pte file `path`, with all that the GPU can run delegated to Vulkan.

    Args:
        model: an nn.Module, an ExportedProgram, or a dict of either by method name.
        example_inputs: a tuple of positional arguments or a dict of keyword arguments; None for
            an ExportedProgram. With several methods, a dict of those by method name. Mark
            with `optional()` those that callers may omit. A list of such examples gives a graph
            for each of their sizes.
        dynamic_shapes: as for `torch.export.export`; by method name with several methods.
            Every dynamic size needs a `max`.
        weights: a .ptd file for the weights. None keeps them in the .pte.
        shard_bytes: split `weights` into files of at most this size.
        precision: "fp32", or "fp16" for half storage behind a float32 interface.
        quantize: "int8" or "int4" for the weights of linear layers, embeddings and convolutions.
        group_size: how many int4 weights share a scale; a multiple of 8, and 32 by default.
        target: "shim" for `runtime_shim`, or "stock" for a file that ExecuTorch's C++ runtime
            runs too.
        fast_math: with "stock", use that runtime's kernels even where they lose a NaN or
            approximate, as its GELU does. The report lists such calls.
        objects: bytes or torch custom-class objects to store in the file, by name.
        debug_info: store each call's module and source line, which `vkpte compare` needs.
        cache_precision: "fp32" or "fp16" for a key-value cache. By default it is "fp16" if the
            weights are quantised, and else `precision`.
        replaceable: patterns such as "head.*" for the weights that `Program.bind` may replace, or
            a dict of those tensors by the names to give them. They are not folded or quantised.
        bits: quantise to this many bits a weight on average, from 3.5 to 8.5, and give the most to
            the matrices where they help most.
        calibration: a list of inputs like `example_inputs`, on which each layer's rounding errors
            are made to cancel; by method name with several methods. Or a `Calibration`.
        exact: keep a GPU from rounding the inputs of quantised linear layers to int8, which is
            faster and costs a little accuracy.
        on_stage: called with a few words as each long step starts, such as "tracing".
        etrecord: write the ETRecord of `forward` here, for ExecuTorch's Inspector. It holds a copy
            of the weights. For other methods, give a path by each one's name.
        decompositions: by torch operator, a function of the same arguments that computes it from
            other operators.
        max_predicted_size: the bound for a length that the model computes from its data, and does
            not bound itself. A run that passes it is an error.
    """
    # The arguments are checked before tracing, which may take minutes.
    options = Options(
        precision,
        quantize,
        group_size,
        target=target,
        fast_math=bool(fast_math),
        cache_precision=cache_precision,
        bits=bits,
        debug_info=bool(debug_info),
        exact=bool(exact),
    )
    if replaceable and target == "stock":
        raise InputError("the C++ runtime cannot replace weights; leave out target='stock'")
    calibration = Calibration.of(calibration, options.quantize)
    if calibration:
        is_several = isinstance(model, Mapping) and calibration.model is None
        calibration.by_method(list(model) if is_several else ["forward"])
    runtime = target_for(options)
    path = _destination("path", path)
    weights = None if weights is None else _destination("weights", weights)
    _check_weights(path, weights, shard_bytes)
    records = _record_paths(etrecord, model, [path, weights])
    data = NamedData(path, weights)
    metadata = Metadata(objects=data.add_objects(objects), sealed=True)

    announce = on_stage or (lambda stage: None)
    rules = decomposition_rules(decompositions)
    decompose = partial(decomposed, target=runtime, rules=rules)
    frontend = Frontend(decompose, runtime.has_variants, checked_bound(max_predicted_size))
    models = model.values() if isinstance(model, Mapping) else [model]

    with (
        quiet(),
        torch.no_grad(),
        without_traps(models, example_inputs),
        runtime.tracing(),
        AtomicGroup() as record_files,
    ):
        announce("tracing")
        changing = partial(changing_weights, replaceable=replaceable)
        methods = frontend.trace(model, example_inputs, dynamic_shapes, changing)
        if any(is_quantised(method.program) for method in methods.values()):
            options = replace(options, exact=True)
        if calibration or bits:
            announce("calibrating" if calibration else "sharing out the bits")
        plan = _plan(methods, options, calibration, replaceable)
        announce(f"{'quantising' if options.quantize else 'hashing'} the weights")
        spill = Spill(path.parent)
        planned = target_for(
            replace(options, plan=plan.matrices, rounded=RoundedOnce(spill)), spill
        )
        lowered, float32 = _lower(methods, planned, replaceable)
        metadata.methods = {name: method.info for name, method in methods.items()}
        metadata.cpu_operators = [op for each in lowered.values() for op in each.cpu_operators]
        calls = _own_names(methods), metadata.cpu_operators
        report = lowering_report(_partitions(lowered), options, plan, float32, *calls)
        metadata.int8_activations = options.int8_activations and report.quantised is not None
        with export_step(f"write the host's program{_suspects(metadata.cpu_operators)}"):
            emitted = _emit(methods, lowered, data)
            skeleton = read_pte(ByteRange.from_bytes(emitted.content))
        for name, record in records.items():
            with (
                record_files.write(record) as file,
                export_step(f"write the ETRecord of '{name}'"),
            ):
                written = lowered[name], skeleton.methods[name], emitted.handles[name]
                write_etrecord(file, methods[name].program, methods[name].examples, *written)
        signatures = (read_signature(method.program) for method in methods.values())
        metadata.weights = with_tied_names(data.names, signatures)
        debug = _debug_info(lowered, options, calibration is not None) if debug_info else None
        announce("writing")
        data_files = _write(path, weights, shard_bytes, skeleton, data, metadata, debug)

    trained = training_notes({name: methods[name].model for name in report.methods})
    report = replace(
        report,
        weight_bytes=sum(data.entries[key].size for key in data.names),
        notes=(*trained, *frontend.notes, *report.notes, *runtime.notes(metadata.methods)),
    )
    stock = stock_verdict(skeleton.methods.values())
    return ExportReport(**vars(report), path=path, data_files=data_files, stock=stock)


def _plan(
    methods: Mapping[str, Traced],
    options: Options,
    calibration: Calibration | None,
    replaceable: Replaceable,
) -> ModelPlan:
    if not (options.bits or calibration):
        return ModelPlan()
    programs = {name: method.program for name, method in methods.items()}
    changing = changing_weights(programs.values(), replaceable)
    if calibration and calibration.model is None:
        calibration = replace(calibration, samples=_samples_by_graph(calibration, methods))
    with export_step("calibrate the model" if calibration else "share out the bits"):
        return plan_model(programs, changing, options.quantiser, options.bits, calibration)


def _samples_by_graph(calibration: Calibration, methods: Mapping[str, Traced]) -> dict[str, Any]:
    """A sample goes to the graph that takes its sizes. If none does, the first says why."""
    found = defaultdict(list)
    for name, samples in calibration.by_method(_own_names(methods)).items():
        for sample in samples:
            inputs, graphs = as_arguments(name, sample), [name, *methods[name].info.variants]
            found[next((n for n in graphs if takes(methods[n].info, inputs)), name)].append(sample)
    return found


def _own_names(methods: Mapping[str, Traced]) -> tuple[str, ...]:
    variants = {name for each in methods.values() for name in each.info.variants}
    return tuple(name for name in methods if name not in variants)


def _lower(
    methods: Mapping[str, Traced], target: Target, replaceable: Replaceable
) -> tuple[dict[str, Lowered], dict[str, Float32Values]]:
    """Partition and compile each method. Also returns what stays float32 in each."""
    with export_step("lower the model"):
        signatures = {name: read_signature(method.program) for name, method in methods.items()}
        states = state_names(signatures.values())
        target.check_buffers(signatures, states)
        names = replaceable_names(signatures.values(), replaceable, states)
        refuse_replaced_views(signatures.values(), names)
        tables = embedding_tables(signatures.values())

        def annotate(weight: FxWeight) -> FxWeight:
            key = identity(weight.tensor)
            return replace(weight, replaceable_as=names.get(key, ()), is_table=key in tables)

        float32 = _float32_values(methods, target.options)
        share_states(zip(float32.values(), signatures.values(), strict=True), states)
        lowered = {
            name: lower(name, method.program, states, target, float32[name], annotate)
            for name, method in methods.items()
        }
    return lowered, float32


def _float32_values(methods: Mapping[str, Traced], options: Options) -> dict[str, Float32Values]:
    """The methods run in their order, so that a decoder is seen with its encoder's results."""
    if options.precision != "fp16":
        return {name: Float32Values() for name in methods}
    found: dict[str, Float32Values] = {}
    written: dict[Any, Any] = {}
    for name, method in methods.items():
        found[name] = find_float32_values(method.program, method.examples, method.model, written)
    return found


def _emit(
    methods: Mapping[str, Traced], lowered: Mapping[str, Lowered], data: NamedData
) -> executorch_api.Emitted:
    """The .pte without its named data. The weights that it refers to are added to `data`."""
    for partition in _partitions(lowered):
        for blob in partition.blobs:
            data.add_weight(blob)
    hosts = {
        name: host_program(
            methods[name].program, each.module, each.signature, bool(each.cpu_operators), data
        )
        for name, each in lowered.items()
    }
    return executorch_api.emit(hosts, bound_new_size)


def _debug_info(lowered: Mapping[str, Lowered], options: Options, calibrated: bool) -> DebugInfo:
    methods = [
        describe_method(name, each.calls, [part.provenance for part in each.partitions])
        for name, each in lowered.items()
    ]
    return DebugInfo(methods, CALIBRATED if calibrated else options.quantize, options.group_size)


def _write(
    path: Path,
    weights: Path | None,
    shard_bytes: int | None,
    skeleton: PteFile,
    data: NamedData,
    metadata: Metadata,
    debug: DebugInfo | None,
) -> tuple[Path, ...]:
    """Write the .pte and its .ptd files. Returns the paths of the latter."""
    data_files = data.by_file()
    embedded = data_files.pop(path)
    if weights is not None and shard_bytes is not None:
        data_files |= split_into_shards(weights, data_files.pop(weights), shard_bytes)
    metadata.data_files = [file.name for file in data_files]
    embedded.append(Entry.of(METADATA_KEY, metadata.to_bytes()))
    if debug:
        embedded.append(Entry.of(DEBUG_KEY, debug.to_bytes()))
    write_files(path, skeleton, embedded, data_files)
    return tuple(data_files)


def _partitions(lowered: Mapping[str, Lowered]) -> list[Compiled]:
    return [partition for method in lowered.values() for partition in method.partitions]


def _suspects(calls: list[CpuOperator]) -> str:
    """Name the CPU calls for an error message. ExecuTorch names none, but one must be the cause."""
    places = (f"{call.operator} in '{call.layer or call.method}'" for call in calls)
    named = list(dict.fromkeys(places))[:4]
    return f", which calls {', '.join(named)}" if named else ""


def _destination(what: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{what} is a {type(given).__name__}; give a file path")
    path = Path(given)
    check_target(path)
    return path


def _record_paths(given: Any, model: Any, others: list[Path | None]) -> dict[str, Path]:
    """Each method's ETRecord path. The Inspector takes a record of only one method."""
    if given is None:
        return {}
    names = list(model) if isinstance(model, Mapping) else ["forward"]
    if not isinstance(given, Mapping):
        given = {names[0] if len(names) == 1 else "forward": given}
    if not given.keys() <= set(names):
        raise InputError(f"etrecord must be a dict of paths keyed by the method names {names}")
    paths = {name: _destination("etrecord", each) for name, each in given.items()}
    every = [each.resolve() for each in (*others, *paths.values()) if each]
    if len(set(every)) < len(every):
        raise InputError("etrecord names a path that is in use; give each record its own file")
    return paths


def _check_weights(path: Path, weights: Path | None, shard_bytes: Any) -> None:
    if weights is not None and weights.resolve() == path.resolve():
        raise InputError(f"weights and path are both {path}; give the weights their own file")
    if weights is not None and weights.suffix != ".ptd":
        raise InputError(f"weights is {weights}; its name must end in .ptd")
    if shard_bytes is not None and weights is None:
        raise InputError("shard_bytes needs weights=, the .ptd path that names the shards")
    if shard_bytes is not None and (type(shard_bytes) is not int or shard_bytes <= 0):
        raise InputError(f"shard_bytes is {shard_bytes!r}; give a positive number of bytes")
