"""Compiles a .pte for the C player, with no device and no torch."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime_shim.ahead_of_time.coverage import Covered, cover
from runtime_shim.ahead_of_time.embedding import write_embedded
from runtime_shim.ahead_of_time.entries import Entries, EntryPoint, first_axes
from runtime_shim.ahead_of_time.lowering import Tables
from runtime_shim.ahead_of_time.targets import (
    FEWEST_BINDINGS,
    GPU_PROFILES,
    TARGETS,
    needs_of,
    offers,
)
from runtime_shim.compiler.graph import cache_sizes
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.subgroup_trial import expected_results, trial_plan
from runtime_shim.inputs import Signature, ValueSpec, joint_signature
from runtime_shim.limits import Limits
from serialization import InputError, UnsupportedError
from serialization.dtypes import ScalarType
from serialization.extras.conditions import in_names
from serialization.io.atomic import atomic_write
from serialization.model import Model, Source
from serialization.plan import compiled
from serialization.plan.compiled import NONE, Needs

__all__ = ["CompileReport", "compile_model"]


@dataclass(frozen=True)
class CompileReport:
    path: Path
    nbytes: int
    """The size of the plans and their shaders."""
    methods: tuple[str, ...]
    plans: dict[str, int]
    """How many plans each profile has."""


def compile_model(
    source: Source,
    path: str | os.PathLike[str],
    *,
    profiles: Collection[str] = GPU_PROFILES,
    methods: Collection[str] = (),
    data: Iterable[Source] = (),
    exact: bool = False,
    embed: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> CompileReport:
    """Write the plans that the C player needs to run a model at every size that it allows.

    Args:
        profiles: the classes of device to compile for. `baseline` is always added.
        methods: those to compile. Default: all.
        data: .ptd files. Those beside the .pte are found without being named.
        exact: never round a quantised layer's input to int8, even if the file allows it.
        embed: write a .pte that holds the model and the plans, for our ExecuTorch backend.
        progress: called with how many steps are done, and their number.
    """
    if isinstance(profiles, str) or isinstance(methods, str):
        raise InputError("profiles and methods are lists of names, not one name")
    if embed and methods:
        raise InputError("a file with embedded plans keeps every method; name none")
    if unknown := [name for name in profiles if name not in TARGETS]:
        raise InputError(f"there is no profile {unknown[0]!r}; they are {', '.join(TARGETS)}")
    targets = [
        each for name in TARGETS if name in (*profiles, "baseline") for each in TARGETS[name]
    ]
    with Model(source, data) as model:
        model.require_data()
        _check_output(output := Path(path), model, embed)
        entries = Entries(model)
        if embed:
            entries.add_delegates()
        else:
            entries.add_methods(methods)
        content, plans = compile_entries(entries, targets, exact, progress)
        if embed:
            write_embedded(output, entries, content)
            return CompileReport(output, len(content), tuple(model.program.methods), plans)
    with atomic_write(output) as file:
        file.write(content)
    names = tuple(dict.fromkeys(each.name for each in entries.found))
    return CompileReport(output, len(content), names, plans)


def _check_output(path: Path, model: Model, embed: bool) -> None:
    for origin in model.origin, *(each.file.origin for each in model.data_files):
        if os.path.exists(path) and os.path.exists(origin) and path.samefile(origin):
            raise InputError(f"{path} is a file of the model; give the result a name of its own")
    suffix = path.suffix.lower()
    if embed and suffix != ".pte":
        raise InputError(f"{path}: with --embed the result is a model; name it .pte")
    if not embed and suffix in (".pte", ".ptd"):
        raise InputError(
            f"{path}: plans alone are no {suffix} file; name it .plan, or write a .pte with --embed"
        )


def compile_entries(
    entries: Entries,
    targets: Sequence[Limits],
    exact: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> tuple[bytes, dict[str, int]]:
    """The file's bytes, and how many plans each profile has."""
    model, tables, made = entries.model, Tables(), list[compiled.StoredTarget]()
    rounds = model.metadata.int8_activations and not exact
    calls: list[set[int]] = [set() for _ in entries.found]
    for done, limits in enumerate(targets):
        if progress:
            progress(done, len(targets))
        better = made[-1] if made and made[-1].profile == limits.profile.name else None
        if better and offers(limits, better.needs, better.bindings):
            continue
        is_optional = better and limits.max_bindings == FEWEST_BINDINGS
        with contextlib.suppress(*[UnsupportedError] if is_optional else []):
            profile = DeviceProfile(limits, int8_activations=rounds)
            plans = [list(cover(entry, profile)) for entry in entries.found]
            made.append(_target(tables, limits, entries, plans))
            for own, found in zip(calls, plans, strict=True):
                own.update(call for each in found for call in each.plan.calls)
    index = compiled.StoredIndex(
        sections=tables.sections.table(),
        data_files=tuple(Path(each.file.origin).name for each in model.data_files),
        blobs=tables.blobs(model, entries.blobs),
        weights=tuple(tables.weights),
        states=tuple(state for _, state in tables.states),
        errors=tuple(tables.errors.items()),
        methods=tuple(
            _method([entries.found[at] for at in own], [calls[at] for at in own])
            for own in entries.by_method()
        ),
        targets=tuple(made),
    )
    counts = dict.fromkeys((each.profile for each in made), 0)
    for each in made:
        counts[each.profile] += sum(map(len, each.plans))
    return tables.sections.file(index), counts


def _target(
    tables: Tables,
    limits: Limits,
    entries: Entries,
    plans: Sequence[Sequence[Covered]],
) -> compiled.StoredTarget:
    pipelines = {pipeline for found in plans for each in found for pipeline in each.plan.pipelines}
    needs, trial, digest = needs_of(pipelines, limits), NONE, bytes(32)
    if Needs.SUBGROUPS in needs and limits.gpu:
        trial = tables.add(trial_plan(limits), (), [0])
        digest = hashlib.sha256(expected_results(limits.subgroup_size).data).digest()

    def choice(entry: EntryPoint, each: Covered) -> compiled.StoredChoice:
        caches = [state.name for state in entry.graph.caches]
        section = tables.add(each.plan, entry.sources, entry.results, caches)
        return compiled.StoredChoice(section, each.low, each.high)

    return compiled.StoredTarget(
        limits.profile.name,
        needs,
        limits.subgroup_size,
        (limits.matrix_side, limits.matrix_columns, limits.matrix_depth),
        max((max(pipeline.bindings) for pipeline in pipelines), default=1),
        limits.max_binding_bytes,
        trial,
        digest,
        tuple(
            tuple(choice(entries.found[at], each) for at in own for each in plans[at])
            for own in entries.by_method()
        ),
    )


def _method(graphs: Sequence[EntryPoint], calls: Sequence[set[int]]) -> compiled.StoredMethod:
    """`calls` has those of each graph that can fail."""
    entry, places = graphs[0], defaultdict[int, dict[str, None]](dict)
    for graph, own in zip(graphs, calls, strict=True):
        for call in own:
            places[call][graph.place(call)] = None
    whole = joint_signature([Signature(tuple(e.inputs), tuple(e.outputs)) for e in graphs])
    sides = (" and ".join(in_names(c.text, e.input_names) for c in e.conditions) for e in graphs)
    starts = dict(zip((spec.name for spec in entry.inputs), first_axes(entry.inputs), strict=False))

    def port(spec: ValueSpec) -> compiled.StoredPort:
        fields = spec.name, ScalarType[spec.dtype], spec.min_shape or (), spec.shape or ()
        sources = spec.default.sizes if spec.default else []
        if not spec.default or any(each and each.input not in starts for each in sources):
            return compiled.StoredPort(*fields)
        like = tuple(starts[each.input] + each.axis if each else NONE for each in sources)
        return compiled.StoredPort(*fields, float(spec.default.fill), like)

    return compiled.StoredMethod(
        entry.name,
        tuple(map(port, whole.inputs)),
        tuple(map(port, whole.outputs)),
        NONE if entry.positions is None else entry.sources[entry.positions],
        tuple(cache_sizes(entry.graph.caches)) if entry.graph.caches else (),
        next(sides) if len(graphs) == 1 else f"the sizes of its {len(graphs)} graphs",
        tuple((call, " or ".join(places[call])) for call in sorted(places)),
    )
