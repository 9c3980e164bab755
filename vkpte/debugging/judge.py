"""Runs the subject and the reference in step, and decides which operators diverge.

Accumulated errors and each call's own errors take one run each, first unfused and then fused.
Unfused, a residual cannot hide a layer's error. Fused, the kernels are those of a normal run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runtime_shim.debugging.calls import Call
from runtime_shim.debugging.probe import LiveRun, Stop
from serialization import InputError
from serialization.operator_table import Trait, has_trait
from serialization.vk.operator_names import RANDOM
from vkpte.debugging import tolerances
from vkpte.debugging.metrics import Error, comparable, is_float, measure
from vkpte.debugging.overlap import Handles, map_outputs
from vkpte.debugging.reference import Reference, Subject
from vkpte.debugging.results import Comparison, Row

_Place = tuple[int, int]


class _Mode(NamedTuple):
    fused: bool
    own: bool
    as_stored: bool
    """Whether the reference's weights are quantised like the file's, which leaves no loss."""


@dataclass
class _Known:
    """What one run has shown of a value."""

    error: Error | None = None
    unchecked: list[Call] = field(default_factory=list)
    """Calls since the last compared value, whose errors show only in what reads this one."""
    inherited: float = 0.0


class Judge:
    def __init__(self, reference: Reference, subject: Subject, tolerance: float | None) -> None:
        self._reference, self._subject, self._tolerance = reference, subject, tolerance
        table = self._table = reference.table
        self._calls = table.by_place()
        self._rows: dict[_Place, Row] = {}
        self._precisions: dict[_Place, str] = {}
        self._host_calls = self._find_host_calls()
        self._is_live = isinstance(subject, LiveRun)
        self._has_own = self._is_live or reference.can_follow
        self._is_quantised = any(call.quantised for call in table.calls)

    def run(self) -> Comparison:
        if self._is_quantised and self._reference.can_follow:
            self._run(_Mode(fused=False, own=True, as_stored=False))
        for fused in (False, True) if self._subject.fuses else (False,):
            got, expected = self._run(_Mode(fused, own=False, as_stored=False))
            if self._has_own:
                self._run(_Mode(fused, own=True, as_stored=True))
        rows = [row for _, row in sorted(self._rows.items())]
        outputs = self._outputs(got, expected)
        if not any(row.diverges for row in rows):
            self._judge_outputs(rows, outputs, got)
        notes, subject = list(self._reference.notes), self._subject
        written = {(call.delegate, call.index) for call in self._table.calls if call.handles}
        if written and len(self._rows) * 2 < len(written):
            notes.append(
                f"only {len(self._rows)} of the file's {len(written)} calls were compared; the "
                "rest are views, lie in a branch that did not run, or are not in this model"
            )
        names = self._reference.name, subject.origin, subject.device
        return Comparison(*names, self._table, rows, outputs, notes)

    def _run(self, mode: _Mode) -> tuple[list[np.ndarray], list[np.ndarray]]:
        fused, own, as_stored = mode
        other = self._reference.start(fused=fused, as_stored=as_stored)
        known: dict[_Place, _Known] = {}

        def visit(stop: Stop) -> Mapping[int, np.ndarray] | None:
            pairs = self._pairs(stop, other.values(stop))
            operators = [self._calls[stop.delegate, index].operator for index in stop.calls]
            if operators == [RANDOM] and self._reference.can_follow:
                # Any draw is right, so the reference goes on with the subject's.
                pairs = {index: (drawn, drawn) for index, (drawn, _) in pairs.items()}
                other.replace(stop, {index: drawn for index, (drawn, _) in pairs.items()})
            self._note(stop, pairs, known, mode)
            if not own:
                return None
            # Both sides go on from the very same numbers: the reference's, if the device can be
            # given them, rounded as it stores them.
            shared = {i: _stored(b, a) if self._is_live else a for i, (a, b) in pairs.items()}
            other.replace(stop, shared)
            return shared

        outputs = self._subject.replay(visit, fused=fused)
        return outputs, [] if own else other.outputs()

    def _pairs(
        self, stop: Stop, expected: Mapping[Handles, np.ndarray]
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The subject's value and the reference's, by the former's index."""
        keys = ((self._reference.handles(stop.delegate, index), index) for index in stop.values)
        indices = {key: index for key, index in keys if key[-1:] in expected}
        got = {key: stop.values[index] for key, index in indices.items()}
        by_last = {key[-1]: index for key, index in indices.items()}
        return {
            by_last[pair.runtime_handles[-1]]: (pair.runtime_output, pair.aot_output)
            for pair in map_outputs(expected, got, lambda want, have: comparable(have, want))
        }

    def _note(
        self,
        stop: Stop,
        pairs: Mapping[int, tuple[np.ndarray, np.ndarray]],
        known: dict[_Place, _Known],
        mode: _Mode,
    ) -> None:
        errors = {index: measure(*pair) for index, pair in pairs.items()}
        if stop.calls:
            groups = [[self._calls[stop.delegate, index] for index in stop.calls]]
        else:
            known |= {(stop.delegate, index): _Known(error) for index, error in errors.items()}
            places = ((stop.delegate, index) for index in errors)
            groups = [[self._host_calls[place]] for place in places if place in self._host_calls]
        for calls in groups:
            reads = [known.get((stop.delegate, i)) for call in calls for i in call.reads]
            sources = [source for source in reads if source]
            earlier = [call for source in sources for call in source.unchecked]
            inherited = max(
                (s.error.relative if s.error else s.inherited for s in sources), default=0.0
            )
            # A loop runs a call many times.
            again = bool(stop.calls) and any((stop.delegate, i) in known for i in calls[-1].writes)
            for index in calls[-1].writes:
                unchecked = [] if index in errors else _distinct([*earlier, *calls])
                known[stop.delegate, index] = _Known(errors.get(index), unchecked, inherited)
            judged = [index for index in calls[-1].writes if index in errors]
            if has_trait(calls[0].operator, Trait.TIES):
                judged = [index for index in judged if index == calls[-1].writes[0]]
            if not judged:
                continue
            worst = max(judged, key=lambda index: errors[index].relative)
            error, values = errors[worst], pairs[worst][0]
            row = self._row(calls[-1], earlier, values.shape)
            if not mode.own:
                row.accumulated = _worse(row.accumulated, error) if again else error
            elif not mode.fused and row.own is None:
                row.own = error
            if mode.as_stored or not self._has_own:
                peak = next((s.error.peak for s in reads[:1] if s and s.error), 0.0)
                evidence = _Evidence(error, is_float(values), peak, 0.0 if mode.own else inherited)
                self._judge(row, calls, earlier, evidence)

    def _row(self, call: Call, earlier: Sequence[Call], shape: tuple[int, ...]) -> Row:
        """Calls that together make one operation share a row, named after the first."""
        place = call.delegate, call.index
        if place not in self._rows:
            kin = [c for c in earlier if c.handles[:1] == call.handles[:1] and c.quantised]
            first = min([*kin, call], key=lambda c: c.index)
            precision = first.quantised or self._precision(call)
            self._rows[place] = Row(
                first.operator, call.module, call.source, *place, call.handles, precision, shape
            )
            if call.index < 0:
                self._rows[place].call = None
        return self._rows[place]

    def _precision(self, call: Call) -> str:
        place = call.delegate, call.index
        if place not in self._precisions:
            both = "fp16" if call.half else "fp32", self._reference.coarsest(call)
            self._precisions[place] = tolerances.coarsest(both)
        return self._precisions[place]

    def _judge(
        self,
        row: Row,
        calls: Sequence[Call],
        earlier: Sequence[Call],
        evidence: "_Evidence",
    ) -> None:
        involved, error = [*earlier, *calls], evidence.error
        precisions = [self._precision(call) for call in involved]
        for call in involved:
            if call.quantised and not self._reference.explains(call):
                precisions.append(call.quantised)
            elif call.quantised and not self._table.quantize:
                precisions.append("bf16")  # Quantised activations may round either way.
        precision = tolerances.coarsest(precisions)
        tolerance = self._tolerance or tolerances.OWN[precision]
        floor = tolerances.HALF_STEP * (precision != "fp32")
        if has_trait(calls[0].operator, Trait.SUMS):
            floor += tolerances.CANCELLATION * evidence.input_peak
        if evidence.inherited and not evidence.is_float:
            return  # The smallest difference can flip a comparison.
        if evidence.inherited == np.inf:
            return
        if not error.exceeds(max(tolerance, tolerances.GROWTH * evidence.inherited), floor):
            return
        parts = [self._rows.get((call.delegate, call.index)) for call in calls]
        if any(part.diverges for part in parts if part):
            return
        row = parts[0] or row
        row.reason = _describe(error, tolerance, precision)
        if len(calls) > 1:
            row.reason += f", when fused with {' and '.join(c.operator for c in calls[1:])}"
        if changed := self._reference.changed(calls[0]):
            row.reason += f"; it was folded into {calls[0].module!r} with other parameters"
            row.module, row.operator, row.source = changed.module, changed.operator, changed.source

    def _find_host_calls(self) -> dict[_Place, Call]:
        """A stand-in call for each input of a delegate that a CPU operator computes."""
        table = self._table
        operations = {op.handle: op for op in table.operations}
        written = {(call.delegate, index) for call in table.calls for index in call.writes}
        on_device = {(h, piece) for *place, h, piece in table.values if tuple(place) in written}
        found = {}
        for at, (delegate, index, handle, piece) in enumerate(table.values):
            if (handle, piece) not in on_device:
                on_device.add((handle, piece))
                op, order = operations[handle], at - len(table.values)
                call = Call(delegate, order, op.operator, op.module, op.source, [handle])
                call.writes = [index]
                found[delegate, index] = call
        return found

    def _outputs(self, got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[Row]:
        calls = self._table.calls
        precision = tolerances.coarsest(call.quantised or self._precision(call) for call in calls)
        rows = []
        for name, a, b in zip(self._subject.output_names, got, expected, strict=False):
            if object in (a.dtype, b.dtype):
                continue
            if not comparable(a, b):
                raise InputError(
                    f"the output {name!r} is {a.dtype.name}{list(a.shape)} in "
                    f"{self._subject.origin} and {b.dtype.name}{list(b.shape)} in "
                    f"{self._reference.name}; give the model that was exported"
                )
            narrow = {"bfloat16": "bf16", "float16": "fp16"}.get(b.dtype.name, "fp32")
            row = Row(name, None, precision=tolerances.coarsest([precision, narrow]), shape=a.shape)
            row.accumulated = measure(a, b)
            rows.append(row)
        return rows

    def _judge_outputs(
        self, rows: Sequence[Row], outputs: Sequence[Row], got: Sequence[np.ndarray]
    ) -> None:
        """No operator is wrong alone, but small errors may add up, or lie where none is seen."""
        arrays = dict(zip(self._subject.output_names, got, strict=True))
        quantised = [call for call in self._table.calls if call.quantised]
        is_explained = bool(quantised) and all(map(self._reference.explains, quantised))
        for output in outputs:
            error = output.accumulated
            limit = max(tolerances.OUTPUTS[output.precision], 10 * (self._tolerance or 0))
            assert error is not None
            is_expected = is_explained or (bool(rows) and not is_float(arrays[output.operator]))
            if error.stray or (not is_expected and error.exceeds(limit, tolerances.OUTPUT_FLOOR)):
                output.reason = _describe(error, limit, output.precision)
                for row in rows:
                    so_far = row.accumulated
                    if so_far and (so_far.stray if error.stray else so_far.relative > limit):
                        row.reason = "accumulated: " + _describe(so_far, limit, output.precision)
                        break


@dataclass(frozen=True)
class _Evidence:
    error: Error
    is_float: bool
    input_peak: float
    inherited: float
    """The relative error of its inputs, if the two sides did not have the same ones."""


def _describe(error: Error, tolerance: float, precision: str) -> str:
    if error.stray:
        cause = "; float16 ends at 65,504" if precision == "fp16" and error.infinities else ""
        return f"{error.stray:,} elements are NaN or infinite on one side only{cause}"
    if error.relative > tolerance:
        return f"its relative error is {error.relative:.2g}, and {precision} allows {tolerance:g}"
    return f"some elements are off by {error.max_error:.3g}, where the largest is {error.peak:.3g}"


def _worse(old: Error | None, new: Error) -> Error:
    return old if old and old.relative >= new.relative else new


def _distinct(calls: Sequence[Call]) -> list[Call]:
    """Shorten the list to one call for each precision, and the last few quantised calls."""
    return list({(c.half, c.quantised, c.quantised and c.index): c for c in calls}.values())[-8:]


def _stored(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`values` in the dtype of `like`. Overflows are clamped, so later calls can be checked."""
    if like.dtype == np.float16 and values.dtype != np.float16:
        most, wide = float(np.finfo(np.float16).max), values.astype(np.float32, copy=False)
        values = np.where(np.isinf(wide), wide, np.clip(wide, -most, most))
    with np.errstate(over="ignore"):
        return values.astype(like.dtype, copy=False)
