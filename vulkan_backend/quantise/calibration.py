"""Plans every matrix before any method is lowered, so that all methods store it alike."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from serialization.errors import InputError, first_line
from vulkan_backend.frontend.capture import capture
from vulkan_backend.frontend.decompose import decompose
from vulkan_backend.quantise import budget
from vulkan_backend.quantise.cost import LayerErrors, QuantisationCost
from vulkan_backend.quantise.gptq import hessian_factor, round_by_gptq, second_moments
from vulkan_backend.quantise.quantiser import Planned, Quantiser
from vulkan_backend.quantise.replay import Feed, Replay, WeightMatrix
from vulkan_backend.quantise.samples import Calibration, flat_inputs
from vulkan_backend.quantise.schemes import Scheme

_PROBES = 4
"""How many passes measure the sensitivities."""
_ENOUGH_TO_HOLD_ONE_OUT = 8

_Runs = Sequence[tuple[Replay, list[list[Any]]]]
"""Programs, each with the flat inputs of its samples."""


@dataclass
class ModelPlan:
    matrices: dict[str, Planned] = field(default_factory=dict)
    cost: QuantisationCost | None = None
    notes: list[str] = field(default_factory=list)


def plan_model(
    programs: Mapping[str, ExportedProgram],
    changing: Collection[Hashable],
    quantiser: Quantiser,
    bits: float | None,
    calibration: Calibration | None,
) -> ModelPlan:
    """`programs` are the decomposed methods. `changing` identifies weights that stay floats."""
    plan, replays = (
        ModelPlan(),
        {name: Replay(program, changing) for name, program in programs.items()},
    )
    matrices = {key: each for replay in replays.values() for key, each in replay.matrices.items()}
    runs = _runs(programs, changing, replays, calibration) if calibration else []
    schemes = {key: quantiser.schemes(matrix.load())[0] for key, matrix in matrices.items()}
    total, done = sum(len(replay.matrices) for replay, _ in runs), 0
    probe_steps = -(-total // (4 * _PROBES)) if bits else 0
    total += probe_steps * _PROBES * len(runs)

    def advance(steps: int = 1) -> None:
        nonlocal done
        done += steps
        if calibration and calibration.progress:
            calibration.progress(done, total)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        logits = bool(calibration and calibration.logits)
        if bits:
            listed = list(matrices.values())
            probed = partial(advance, probe_steps)
            sensitivities = _sensitivities(listed, runs, quantiser, logits, probed, plan.notes)
            schemes = budget.spend(bits, listed, quantiser, sensitivities)
        plan.matrices = {key: Planned(scheme) for key, scheme in schemes.items()}
        if runs:
            tables = {key for replay in replays.values() for key in replay.tables}
            _calibrate(plan, matrices, tables, runs, quantiser, logits, advance)
    advance(total - done)
    return plan


def _runs(
    programs: Mapping[str, ExportedProgram],
    changing: Collection[Hashable],
    replays: Mapping[str, Replay],
    given: Calibration,
) -> _Runs:
    if given.model is not None:
        (samples,) = given.by_method(["forward"]).values()
        programs = {"forward": decompose(capture(given.model, samples[0]))}
        replays = {"forward": Replay(programs["forward"], changing)}
    return [
        (replays[name], [flat_inputs(programs[name], each, at) for at, each in enumerate(samples)])
        for name, samples in given.by_method(programs).items()
    ]


def _sensitivities(
    matrices: Sequence[WeightMatrix],
    runs: _Runs,
    quantiser: Quantiser,
    logits: bool,
    advance: Callable[[], None],
    notes: list[str],
) -> dict[str, float]:
    guessed, measured = budget.guessed_sensitivities(matrices), Counter[str]()
    problem = "no float output depends on them"
    try:
        for replay, samples in runs:
            for probe in range(_PROBES):
                sample = samples[probe * len(samples) // _PROBES]
                measured.update(budget.measured_sensitivities(replay, sample, quantiser, logits))
                advance()
    except RuntimeError as error:  # Some operators have no derivative.
        problem, measured = first_line(error), Counter()
    seen = [key for key in guessed if 0 < measured[key] < math.inf]
    if not seen:
        if runs and matrices:
            notes.append(
                f"bits follow the matrices' shapes, since they have no gradients: {problem}"
            )
        return guessed
    # A matrix that no sample reached is taken to be as sensitive as the others of its shape.
    unit = sum(measured[key] for key in seen) / sum(guessed[key] for key in seen)
    return {key: measured[key] if key in seen else unit * guess for key, guess in guessed.items()}


def _calibrate(
    plan: ModelPlan,
    matrices: Mapping[str, WeightMatrix],
    tables: set[str],
    runs: _Runs,
    quantiser: Quantiser,
    logits: bool,
    advance: Callable[[], None],
) -> None:
    rounder = _Rounder(plan.matrices, tables, advance)
    (first, samples), *others = runs
    holds_out = len(samples) >= _ENOUGH_TO_HOLD_ONE_OUT
    for replay, used in (first, samples[:-1] if holds_out else samples), *others:
        replay.run(used, rounder.visit, to_the_end=False)
    missed = [
        matrix.name
        for key, matrix in matrices.items()
        if plan.matrices[key].stored is None and key not in tables
    ]
    if not any(planned.stored is not None for planned in plan.matrices.values()):
        plan.notes.append("calibration changed nothing: its samples reach no linear layer")
    elif missed:
        more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
        plan.notes.append(f"no calibration sample reaches '{missed[0]}'{more}")
    origin = "a sample that calibration left out" if holds_out else "a calibration sample"
    planned = replace(quantiser, plan=plan.matrices)
    plan.cost = _cost(first, samples[-1], planned, logits, origin)


class _Rounder:
    """Rounds each matrix at its first product. Later layers see what that changed."""

    def __init__(
        self, planned: dict[str, Planned], tables: set[str], advance: Callable[[], None]
    ) -> None:
        self._planned, self._tables, self._advance = planned, tables, advance
        self._last: tuple[Sequence[Feed], tuple[Tensor, int]] | None = None

    def visit(self, matrix: WeightMatrix, feeds: Sequence[Feed]) -> Callable[[Feed], Tensor]:
        weights = matrix.load()
        # A table's rows wait for the layer that is tied to it, if there is one.
        if feeds[0].is_table or matrix.key not in self._planned:
            return lambda feed: feed.times(weights)
        scheme, stored = self._planned[matrix.key]
        if stored is None:
            stored = torch.cat(list(self._rounded(matrix, weights, scheme, feeds)))
            self._planned[matrix.key] = Planned(scheme, stored)
            self._advance()
        values: list[Tensor] = []

        def layer(feed: Feed) -> Tensor:
            if not values:  # The last layer's result is never asked for, and it is the largest.
                values.append(scheme.values(stored, matrix.shape[2]).view(matrix.shape))
            return feed.times(values[0])

        return layer

    def _rounded(
        self, matrix: WeightMatrix, weights: Tensor, scheme: Scheme, feeds: Sequence[Feed]
    ) -> Iterable[Tensor]:
        for expert, weight in enumerate(weights):
            moments, tokens = self._moments(feeds, expert, matrix.shape[2])
            if not moments.isfinite().all():
                raise InputError(
                    f"the calibration samples give the layer of '{matrix.name}' inputs that are "
                    "not finite, or too large to square"
                )
            factor = hessian_factor(moments, tokens, matrix.key in self._tables)
            yield round_by_gptq(weight, scheme, factor, matrix.name)

    def _moments(self, feeds: Sequence[Feed], expert: int, depth: int) -> tuple[Tensor, int]:
        """Neighbouring layers often share their input, as a query, a key and a value do."""
        if feeds[0].routes is not None:
            return second_moments((feed.x[feed.routes == expert] for feed in feeds), depth)
        if not (self._last and _are_same(self._last[0], feeds)):
            self._last = None
            self._last = feeds, second_moments((feed.x for feed in feeds), depth)
        return self._last[1]


def _are_same(first: Sequence[Feed], second: Sequence[Feed]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(torch.equal(a.x, b.x) for a, b in pairs)


def _cost(
    replay: Replay, sample: list[Any], quantiser: Quantiser, logits: bool, origin: str
) -> QuantisationCost | None:
    errors = LayerErrors()

    def exact(matrix: WeightMatrix, _: Sequence[Feed]) -> Callable[[Feed], Tensor]:
        return lambda feed: feed.times(matrix.load())

    def rounded(matrix: WeightMatrix, feeds: Sequence[Feed]) -> Callable[[Feed], Tensor]:
        feed = feeds[0]
        if not feed.is_table and feed.routes is None:
            feed = feed._replace(x=quantiser.layer_input(feed.x))
        result = feed.times(quantiser.dequantised(matrix.load()))
        errors.add(matrix.name, result, feeds[0].times(matrix.load()))
        return lambda _: result

    (expected,), (got,) = replay.run([sample], exact), replay.run([sample], rounded)
    return QuantisationCost.of(zip(got, expected, strict=True), logits, errors, origin)
