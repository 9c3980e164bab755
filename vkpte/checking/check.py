"""Runs a new file on its reference's calls, and judges the gap."""

import contextlib
import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

import runtime_shim
from runtime_shim.inputs import as_array
from serialization import DeviceError, ExportError, InputError, UnsupportedError, VkpteError
from serialization.errors import first_line
from vkpte.checking.references import Call, Reference
from vkpte.checking.stored_weights import Layers, Rounding, is_codes
from vkpte.checking.verdict import Verdict
from vkpte.debugging import tolerances
from vkpte.debugging.metrics import comparable, is_float, measure
from vkpte.weight_files import Weight, open_weights
from vulkan_backend.options import GROUP_SIZE, Options
from vulkan_backend.quiet import quiet

_BUDGET = 512 * 2**20
_FLIPS = 0.5
"""The share of an integer output that may differ, where a tie or rounding can decide it."""

Answers = list[list[Any]]
"""For each call, its flat outputs."""


class _Unchecked(Exception):
    """Completes the sentence "not checked: ..."."""


@dataclass
class _Output:
    """One output over all the calls that give it, since a single number's error says little."""

    got: list[np.ndarray]
    expected: list[np.ndarray]
    untouched: list[np.ndarray]


class Check:
    """Made before the export, so that nothing which export does can reach the model's answers."""

    def __init__(self, reference: Reference, options: Options) -> None:
        self._reference: Reference | None = reference
        self._options, self._skipped = options, ""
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
        options = self._options
        precision = tolerances.coarsest(
            [reference.precision, "fp16" if options.fast_math else options.precision]
        )
        calls, origin, is_causal = reference.calls, reference.origin, reference.is_causal
        is_exact = precision == "fp32" and not reference.breaks_ties
        try:
            with open_weights(path, data) as weights:
                budget, rounded = _budget(weights), self._rounded(reference, weights)
            if options.quantize and rounded is None:
                precision, is_exact = tolerances.coarsest([precision, options.quantize]), False
            del reference
            gc.collect()
            with runtime_shim.load(path, data=data, memory_budget=budget) as program:
                outputs = self._outputs(program, calls, rounded or self._untouched, is_causal)
                device = program.device.name if program.device else "the CPU"
            tolerance = tolerances.OUTPUTS[precision]
            gap, whole = _judge(outputs, tolerance, tolerance if is_exact else _FLIPS)
        except (_Unchecked, DeviceError, UnsupportedError) as reason:
            return Verdict(reason=str(reason))
        if rounded is None or not any(map(is_codes, weights)):
            return Verdict(True, None, device, origin, gap, tolerance)
        return Verdict(True, None, device, origin, whole, tolerance, gap)

    def _rounded(self, reference: Reference, weights: list[Weight]) -> Answers | None:
        """The model's answers with the file's quantised weights, if it can be run with those."""
        if not (kind := self._options.quantize):
            return None
        group_size = self._options.group_size or GROUP_SIZE
        rounding = Rounding(reference.weights, weights, kind, group_size)
        try:
            answers = _answers(reference, rounding)
        except _Unchecked:
            return None
        if rounding.far_off:
            raise ExportError(f"{kind} moves '{rounding.far_off}' by more than rounding explains")
        return answers if rounding.is_complete else None

    def _outputs(
        self, program: runtime_shim.Program, calls: list[Call], expected: Answers, is_causal: bool
    ) -> dict[str, _Output]:
        outputs: dict[str, _Output] = {}
        for call, *answers in zip(calls, expected, self._untouched, strict=True):
            if (results := _run(program, call)) is None:
                continue
            if len(results) != len(answers[0]):
                raise ExportError(f"it has {len(results)} outputs, and the model {len(answers[0])}")
            specs = program.signature(call.method).outputs
            for spec, got, wanted, untouched in zip(specs, results, *answers, strict=True):
                if wanted is None:
                    continue
                label = call.label or f"{call.method}'s output '{spec.name}'"
                if not comparable(got, wanted):
                    raise ExportError(
                        f"{label} is {got.dtype.name}{list(got.shape)}, and the model's is "
                        f"{wanted.dtype.name}{list(wanted.shape)}"
                    )
                output = outputs.setdefault(label, _Output([], [], []))
                # Softmax ignores what a row's logits share, and GPT-2's would drown any error.
                offset = untouched.mean(-1, keepdims=True) if is_causal else None
                for side, array in zip(
                    vars(output).values(), (got, wanted, untouched), strict=True
                ):
                    side.append(np.ravel(array if offset is None else array - offset))
        return outputs


def _require_device() -> None:
    try:
        from runtime_shim.device.adapters import choose

        choose(None)
    except DeviceError as error:
        raise _Unchecked(str(error)) from None


def _answers(reference: Reference, rounding: Rounding | None = None) -> Answers:
    is_plain = not (reference.is_causal or rounding)
    layers = contextlib.nullcontext() if is_plain else Layers(reference.is_causal, rounding)
    try:
        with quiet(), torch.no_grad(), layers:
            answers = reference.answers()
    except MemoryError:
        raise
    except Exception as error:
        raise _Unchecked(
            f"the model itself fails on {reference.origin}: {first_line(error)}"
        ) from None
    return [
        [None if leaf is None else np.array(as_array(leaf)) for leaf in _pytree.tree_leaves(answer)]
        for answer in answers
    ]


def _require_same(first: Answers, second: Answers) -> None:
    pairs = zip(*map(_pytree.tree_leaves, (first, second)), strict=True)
    if any(a is not None and a.tobytes() != b.tobytes() for a, b in pairs):
        raise _Unchecked("the model draws random numbers, so no two of its runs agree")


def _budget(weights: list[Weight]) -> int | None:
    """A large file streams its weights. One operator's must fit, and its scales in an eighth."""
    quantised = {name for weight in weights if is_codes(weight) for name in weight.names}
    needs = (
        weight.size * (8 if quantised.intersection(weight.names) and not is_codes(weight) else 2)
        for weight in weights
    )
    budget = max(_BUDGET, *needs, 0)
    return budget if sum(weight.size for weight in weights) > budget else None


def _run(program: runtime_shim.Program, call: Call) -> list[np.ndarray] | None:
    inputs = call.inputs
    if not isinstance(inputs, list):
        # An input that the file lacks is not an error here. It shows in the answer, if it matters.
        inputs = [inputs.get(spec.name) for spec in program.signature(call.method).inputs]
    try:
        return program.run(*inputs, method=call.method)
    except (DeviceError, UnsupportedError):
        raise
    except VkpteError as error:
        if call.may_be_refused and isinstance(error, InputError):
            return None
        raise ExportError(f"it does not run: {error}") from error


def _judge(outputs: dict[str, _Output], tolerance: float, flips: float) -> tuple[float, float]:
    """The largest gap to what was expected, and the largest to the untouched model."""
    gap = whole = 0.0
    compared = False
    for label, output in outputs.items():
        got, expected, untouched = map(np.concatenate, vars(output).values())
        compared |= bool(np.isfinite(expected).any())
        if not is_float(expected):
            if (count := int((got != expected).sum())) > flips * got.size:
                raise ExportError(f"{count} of the {got.size} elements of {label} differ")
            share, total = (float(np.sum(got != side)) for side in (expected, untouched))
            gap, whole = max(gap, share / max(got.size, 1)), max(whole, total / max(got.size, 1))
            continue
        error = measure(got, expected)
        if error.stray:
            raise ExportError(f"{error.stray} elements of {label} are NaN or infinite on one side")
        if error.exceeds(tolerance, tolerances.OUTPUT_FLOOR):
            raise ExportError(
                f"the gap in {label} is {error.relative:.1e}, and {error.max_error:.3g} in one "
                f"element, where {tolerance:g} is allowed"
            )
        # An output that is only noise around zero has no size to be measured against.
        if error.peak > tolerances.OUTPUT_FLOOR or error.relative <= tolerance:
            gap = max(gap, error.relative)
            whole = max(whole, min(measure(got, untouched).relative, 1e300))
    if not compared:
        raise _Unchecked("the model gives no finite number for these inputs")
    return gap, whole
