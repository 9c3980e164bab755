"""Runs a new file on its reference's calls, beside the model."""

import contextlib
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import runtime_shim
from runtime_shim.inputs import as_array
from serialization import (
    DeviceError,
    DeviceMemoryError,
    ExportError,
    InputError,
    UnsupportedError,
    VkpteError,
)
from serialization.errors import first_line
from serialization.extras.generation import METHOD
from serialization.model import Model
from vkpte.checking.references import LOGITS, CheckCall, CheckReference, Methods
from vkpte.checking.verdict import Gaps, Verdict
from vkpte.debugging import tolerances
from vkpte.debugging.metrics import is_float
from vkpte.debugging.stored_weights import Layers, Rounding, is_codes
from vkpte.files.stored_matrices import stored_matrices
from vkpte.files.weight_files import StoredWeight, weights_of
from vkpte.sources.paging import PagingOut
from vulkan_backend.compat import pytree
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.options import Options
from vulkan_backend.quantise.cost import LayerErrors, QuantisationCost

_LARGE_FILE, _BUDGET = 512 * 2**20, 64 * 2**20
_LOOSEST = 0.5
"""A file that passes only a wider limit than this has not been shown to be right."""

Answers = list[list[Any]]
"""For each call, its flat outputs."""


class _Run(NamedTuple):
    """Calls that start from the file's initial state."""

    sizes: str
    """Empty for the sample's own."""
    calls: list[CheckCall]
    expected: Answers
    untouched: Answers | None
    """The original model's answers, which are kept only for the sample."""
    drift: Answers | None = None
    """What rounding activations adds to each float output of the sample, and else None."""


class _Unchecked(Exception):
    """Completes the sentence "not checked: ..."."""


class Check:
    """Checks a file. It runs the model before the export, so that export cannot affect that run."""

    def __init__(
        self, reference: CheckReference, options: Options, calibrated: bool = False
    ) -> None:
        self._reference: CheckReference | None = reference
        self._options, self._skipped = options, ""
        self._calibrated, self._layer_errors = calibrated, LayerErrors()
        self.cost: QuantisationCost | None = None
        """What quantisation loses on the device, once `run` has measured it."""
        try:
            _require_device()
            state = torch.get_rng_state()
            self._untouched = _answers(reference, reference.answers)
            if not torch.equal(state, torch.get_rng_state()):
                _require_same(self._untouched, _answers(reference, reference.answers))
        except _Unchecked as reason:
            self._skipped = str(reason)

    def run(self, path: Path, data: list[Path]) -> Verdict:
        """Raises ExportError if the file is wrong. Frees the model before it loads the file."""
        reference, self._reference = self._reference, None
        assert reference
        if self._skipped:
            return Verdict(reason=self._skipped)
        precision = "fp16" if self._options.fast_math else self._options.precision
        origin, gaps = reference.origin, Gaps(reference.is_causal)
        with Model(path, data) as model:
            weights = weights_of(model)
            budget, is_quantised = _budget(weights), any(map(is_codes, weights))
            is_quantised &= bool(self._options.quantize)
            rounding = self._rounding(reference, model, weights) if is_quantised else None
            methods = {name: model.metadata.whole(name) for name in model.metadata.methods}
            runs = self._runs(reference, methods, rounding)
            if rounding and rounding.seen and model.metadata.int8_activations:
                with contextlib.suppress(_Unchecked):
                    runs[0] = runs[0]._replace(drift=self._drift(reference, runs[0], rounding))
        is_rounded_alike = runs[0].expected is not runs[0].untouched
        # Where the model could not be given all of the file's weights, rounding explains more.
        unexplained = "fp32"
        if rounding and not (is_rounded_alike and rounding.is_complete):
            unexplained = rounding.kind
        precision = tolerances.coarsest([precision, reference.precision])
        is_exact = precision == unexplained == "fp32" and not reference.breaks_ties
        del reference, rounding
        gc.collect()
        try:
            # A last bit can decide an activation's code, so no tight limit holds once they round.
            with runtime_shim.load(path, data=data, memory_budget=budget, exact=True) as program:
                device = program.device.name if program.device else "the CPU"
                results = _add_run(gaps, program, runs[0])
                for run in runs[1:]:
                    program.reset()
                    # A run that the device has no room for says nothing about the file.
                    with contextlib.suppress(DeviceMemoryError):
                        _add_run(gaps, program, run)
        except (DeviceError, UnsupportedError) as reason:
            return Verdict(reason=str(reason))
        if self._options.has_half_cache:
            cached = (call.label for call in runs[0].calls if call.method == METHOD)
            gaps.tolerances = dict.fromkeys(cached, tolerances.OUTPUTS["fp16"])
        tolerance = tolerances.OUTPUTS[precision]
        try:
            found = gaps.judge(tolerance, is_exact)
        except ExportError:
            if tolerances.OUTPUTS[unexplained] <= tolerance:
                raise
            tolerance = tolerances.OUTPUTS[unexplained]
            found = gaps.judge(tolerance, is_exact)
        if found is None:
            return Verdict(reason=f"with {origin}, no output is finite and clear of zero")
        (judged, whole), tolerance = found, max([tolerance, *gaps.tolerances.values()])
        if is_quantised:
            self.cost = self._cost(runs[0].calls, results, origin)
        if tolerance > _LOOSEST:
            return Verdict(
                reason=f"the model cannot be run with the file's {unexplained} weights, so its gap "
                f"of {whole:.1e} may be their rounding or a fault"
            )
        after_rounding, whole = (judged, whole) if is_rounded_alike else (None, judged)
        return Verdict(True, None, device, origin, whole, tolerance, after_rounding, gaps.sizes)

    def _runs(
        self, reference: CheckReference, methods: Methods, rounding: Rounding | None
    ) -> list[_Run]:
        """The sample's own calls, and then those at the file's smallest and largest sizes."""
        expected = self._untouched
        if rounding:
            with contextlib.suppress(_Unchecked):
                rounded = _answers(reference, reference.answers, rounding)
                expected = rounded if rounding.seen else expected
            # The report's cost is that of the sample alone.
            self._layer_errors, rounding.errors = rounding.errors, LayerErrors()
        runs = [_Run("", reference.calls, expected, self._untouched)]
        with quiet(), torch.no_grad(), PagingOut():
            extremes = reference.extremes(methods)
        alike = None if expected is self._untouched else rounding
        for extreme in extremes:
            with contextlib.suppress(_Unchecked):  # The model itself does not take these sizes.
                answers = _answers(reference, extreme.answers, alike)
                runs.append(_Run(extreme.sizes, extreme.calls, answers, None))
        if rounding and rounding.far_off:
            raise ExportError(
                f"quantising moves '{rounding.far_off}' by more than rounding explains"
            )
        return runs

    def _drift(self, reference: CheckReference, sample: _Run, rounding: Rounding) -> Answers:
        """It is found in torch, so that the report says the same on every device."""
        rounding.rounds_inputs, rounding.errors = True, LayerErrors()
        answers = _answers(reference, reference.answers, rounding)
        self._layer_errors = rounding.errors
        return [
            [_difference(*pair) for pair in zip(*call, strict=True)]
            for call in zip(answers, sample.expected, strict=True)
        ]

    def _cost(
        self, calls: list[CheckCall], results: Answers, origin: str
    ) -> QuantisationCost | None:
        """The cost in a language model's logits at every position, or else in the first call."""
        at = next((at for at, call in enumerate(calls) if call.label == LOGITS), 0)
        pairs = [
            (torch.from_numpy(got.astype(np.float32)), torch.from_numpy(exact.astype(np.float32)))
            for got, exact in zip(results[at], self._untouched[at], strict=False)
            if exact is not None and is_float(exact)
        ]
        return QuantisationCost.of(pairs, calls[at].label == LOGITS, self._layer_errors, origin)

    def _rounding(
        self, reference: CheckReference, model: Model, weights: list[StoredWeight]
    ) -> Rounding:
        matrices, quantiser = stored_matrices(model), self._options.quantiser
        return Rounding(reference.weights, weights, matrices, quantiser, self._calibrated)


def _require_device() -> None:
    try:
        from runtime_shim.player.device.physical import choose

        choose(None)
    except DeviceError as error:
        raise _Unchecked(str(error)) from None


def _answers(
    reference: CheckReference, run_model: Callable[[], list[Any]], rounding: Rounding | None = None
) -> Answers:
    is_plain = not (reference.is_causal or rounding)
    layers = contextlib.nullcontext() if is_plain else Layers(reference.is_causal, rounding)
    try:
        with quiet(), torch.no_grad(), layers, PagingOut():
            answers = run_model()
    except MemoryError:
        raise
    except Exception as error:
        raise _Unchecked(
            f"the model itself fails on {reference.origin}: {first_line(error)}"
        ) from None
    return [
        [None if leaf is None else np.array(as_array(leaf)) for leaf in pytree.tree_leaves(answer)]
        for answer in answers
    ]


def _difference(rounded: np.ndarray | None, exact: np.ndarray | None) -> np.ndarray | None:
    if rounded is None or exact is None or not is_float(exact) or rounded.shape != exact.shape:
        return None
    with np.errstate(invalid="ignore"):  # An infinity on both sides has not moved.
        return np.nan_to_num(rounded - exact, posinf=0, neginf=0)


def _require_same(first: Answers, second: Answers) -> None:
    pairs = zip(*map(pytree.tree_leaves, (first, second)), strict=True)
    if any(a is not None and a.tobytes() != b.tobytes() for a, b in pairs):
        raise _Unchecked("the model draws random numbers, so no two of its runs agree")


def _budget(weights: list[StoredWeight]) -> int | None:
    """For checking a large file. Quantised matrices can be cut, and the rest may not."""
    budget = max(_BUDGET, *(2 * weight.size for weight in weights if not is_codes(weight)), 0)
    return budget if sum(weight.size for weight in weights) > max(budget, _LARGE_FILE) else None


def _add_run(gaps: Gaps, program: runtime_shim.Program, run: _Run) -> Answers:
    drift = run.drift or [[None] * len(outputs) for outputs in run.expected]
    steps = zip(run.calls, run.expected, run.untouched or run.expected, drift, strict=True)
    return [_add_call(gaps, program, run.sizes, *step) for step in steps]


def _add_call(
    gaps: Gaps,
    program: runtime_shim.Program,
    sizes: str,
    call: CheckCall,
    expected: list[Any],
    untouched: list[Any],
    drift: list[Any],
) -> list[Any]:
    """Returns the file's outputs with their drift, or none if it may refuse the call and does."""
    inputs, signature = call.inputs, program.signature(call.method)
    if not isinstance(inputs, list):
        # An input that the file lacks is not an error here. It shows in the answer, if it matters.
        inputs = [inputs.get(spec.name) for spec in signature.inputs]
    try:
        results = program.run(*inputs, method=call.method)
    except (DeviceError, UnsupportedError):
        raise
    except VkpteError as error:
        if call.may_be_refused and isinstance(error, InputError):
            return []
        place = f" with an input of {sizes}" if sizes else ""
        raise ExportError(f"it does not run{place}: {error}") from error
    if len(results) != len(expected):
        raise ExportError(f"it has {len(results)} outputs, and the model has {len(expected)}")
    drifted = [
        got + shift if shift is not None and shift.shape == got.shape else got
        for got, shift in zip(results, drift, strict=True)
    ]
    for spec, *sides in zip(signature.outputs, results, expected, drifted, untouched, strict=True):
        if sides[1] is not None:
            gaps.add(call.label or f"{call.method}'s output '{spec.name}'", sizes, *sides)
    return drifted
