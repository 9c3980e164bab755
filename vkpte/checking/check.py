"""Runs a new file on its reference's calls, beside the model."""

import contextlib
import gc
from pathlib import Path
from typing import Any

import numpy as np
import torch

import runtime_shim
from runtime_shim.inputs import as_array
from serialization import DeviceError, ExportError, InputError, UnsupportedError, VkpteError
from serialization.errors import first_line
from serialization.extras.generation import METHOD
from serialization.model import Model
from vkpte.checking.gaps import Gaps
from vkpte.checking.references import LOGITS, CheckCall, CheckReference
from vkpte.checking.stored_weights import Layers, Rounding, is_codes
from vkpte.checking.verdict import Verdict
from vkpte.debugging import tolerances
from vkpte.debugging.metrics import is_float
from vkpte.files.stored_matrices import stored_matrices
from vkpte.files.weight_files import StoredWeight, weights_of
from vkpte.paging import PagingOut
from vulkan_backend.compat import pytree
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.options import Options
from vulkan_backend.quantise.cost import LayerErrors, QuantisationCost

_LARGE_FILE, _BUDGET = 512 * 2**20, 64 * 2**20

Answers = list[list[Any]]
"""For each call, its flat outputs."""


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
            self._untouched = _answers(reference)
            if not torch.equal(state, torch.get_rng_state()):
                _require_same(self._untouched, _answers(reference))
        except _Unchecked as reason:
            self._skipped = str(reason)

    def run(self, path: Path, data: list[Path]) -> Verdict:
        """Raises ExportError if the file is wrong. Frees the model before it loads the file."""
        reference, self._reference = self._reference, None
        assert reference
        if self._skipped:
            return Verdict(reason=self._skipped)
        precision = "fp16" if self._options.fast_math else self._options.precision
        calls, origin, gaps = reference.calls, reference.origin, Gaps(reference.is_causal)
        with Model(path, data) as model:
            weights = weights_of(model)
            budget, is_quantised = _budget(weights), any(map(is_codes, weights))
            is_quantised &= bool(self._options.quantize)
            rounded, unexplained = None, "fp32"
            if is_quantised:
                rounded, unexplained = self._round_alike(reference, model, weights)
        precision = tolerances.coarsest([precision, reference.precision, unexplained])
        is_exact = precision == "fp32" and not reference.breaks_ties
        del reference
        gc.collect()
        try:
            with runtime_shim.load(path, data=data, memory_budget=budget) as program:
                device = program.device.name if program.device else "the CPU"
                steps = zip(calls, rounded or self._untouched, self._untouched, strict=True)
                results = [_add_call(gaps, program, *step) for step in steps]
        except (DeviceError, UnsupportedError) as reason:
            return Verdict(reason=str(reason))
        tolerance = tolerances.OUTPUTS[precision]
        if self._options.has_half_cache:
            cached = (call.label for call in calls if call.method == METHOD)
            gaps.tolerances = dict.fromkeys(cached, tolerances.OUTPUTS["fp16"])
        if (found := gaps.judge(tolerance, is_exact)) is None:
            return Verdict(reason=f"with {origin}, no output is finite and clear of zero")
        (judged, whole), tolerance = found, max([tolerance, *gaps.tolerances.values()])
        if is_quantised:
            self.cost = self._cost(calls, results, origin)
        return Verdict(True, None, device, origin, whole, tolerance, judged if rounded else None)

    def _cost(
        self, calls: list[CheckCall], results: Answers, origin: str
    ) -> QuantisationCost | None:
        """Of a language model's logits at every position, or else of the first call."""
        at = next((at for at, call in enumerate(calls) if call.label == LOGITS), 0)
        pairs = [
            (torch.from_numpy(got.astype(np.float32)), torch.from_numpy(exact.astype(np.float32)))
            for got, exact in zip(results[at], self._untouched[at], strict=False)
            if exact is not None and is_float(exact)
        ]
        return QuantisationCost.of(pairs, calls[at].label == LOGITS, self._layer_errors, origin)

    def _round_alike(
        self, reference: CheckReference, model: Model, weights: list[StoredWeight]
    ) -> tuple[Answers | None, str]:
        """The model's answers with the file's quantised weights, and the precision left over.

        There are no answers if the model reads none of those weights as they are.
        """
        matrices, quantiser = stored_matrices(model), self._options.quantiser
        kind = "int3" if any(matrix.bits < 4 for matrix in matrices) else quantiser.kind
        rounding = Rounding(reference.weights, weights, matrices, quantiser, self._calibrated)
        self._layer_errors = rounding.errors
        try:
            answers = _answers(reference, rounding)
        except _Unchecked:
            return None, kind
        if rounding.far_off:
            raise ExportError(
                f"quantising moves '{rounding.far_off}' by more than rounding explains"
            )
        return answers if rounding.seen else None, "fp32" if rounding.is_complete else kind


def _require_device() -> None:
    try:
        from runtime_shim.player.device.physical import choose

        choose(None)
    except DeviceError as error:
        raise _Unchecked(str(error)) from None


def _answers(reference: CheckReference, rounding: Rounding | None = None) -> Answers:
    is_plain = not (reference.is_causal or rounding)
    layers = contextlib.nullcontext() if is_plain else Layers(reference.is_causal, rounding)
    try:
        with quiet(), torch.no_grad(), layers, PagingOut():
            answers = reference.answers()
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


def _require_same(first: Answers, second: Answers) -> None:
    pairs = zip(*map(pytree.tree_leaves, (first, second)), strict=True)
    if any(a is not None and a.tobytes() != b.tobytes() for a, b in pairs):
        raise _Unchecked("the model draws random numbers, so no two of its runs agree")


def _budget(weights: list[StoredWeight]) -> int | None:
    """For checking a large file. Quantised matrices can be cut, and the rest may not."""
    budget = max(_BUDGET, *(2 * weight.size for weight in weights if not is_codes(weight)), 0)
    return budget if sum(weight.size for weight in weights) > max(budget, _LARGE_FILE) else None


def _add_call(
    gaps: Gaps,
    program: runtime_shim.Program,
    call: CheckCall,
    expected: list[Any],
    untouched: list[Any],
) -> list[Any]:
    """Returns the file's outputs, of which there are none if it may refuse the call and does."""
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
        raise ExportError(f"it does not run: {error}") from error
    if len(results) != len(expected):
        raise ExportError(f"it has {len(results)} outputs, and the model has {len(expected)}")
    for spec, *sides in zip(signature.outputs, results, expected, untouched, strict=True):
        if sides[1] is not None:
            gaps.add(call.label or f"{call.method}'s output '{spec.name}'", *sides)
    return list(results)
