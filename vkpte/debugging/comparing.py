"""`compare()`: open both sides, and run them against each other."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import runtime_shim
from runtime_shim.debugging.captures import Capture, is_capture
from runtime_shim.debugging.probe import LiveRun
from serialization import InputError
from serialization.model import Source
from vkpte.debugging.judge import Judge
from vkpte.debugging.nesting import is_nested, leaves
from vkpte.debugging.reference import CaptureReference, Reference, Subject
from vkpte.debugging.results import Comparison


def compare(
    model: Any,
    file: Source,
    inputs: Any = None,
    *,
    method: str | None = None,
    tolerance: float | None = None,
    data: Source | Iterable[Source] = (),
    device: int | str | None = None,
    verify: bool = True,
    memory_budget: int | None = None,
) -> Comparison:
    """Find the first operator whose result differs by more than its precision explains.

    Args:
        model: the reference. An nn.Module, an ExportedProgram, a .pt2 file, a Hugging Face name
            or folder, or a capture.
        file: a .pte, as a path or bytes, which is run here; or a capture.
        inputs: a tuple of positional arguments or a dict of keyword arguments. A capture has
            its own.
        method: by default a capture's own, or else "forward".
        tolerance: the error allowed of each operator, as a share of its result's root mean square.
            By default it suits each operator's precision.
        data, device, verify, memory_budget: as for `runtime_shim.load`.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise InputError(f"tolerance is {tolerance!r}; give a positive number such as 1e-3")
    with contextlib.ExitStack() as stack:
        theirs, ours = _open_capture(model, stack), _open_capture(file, stack)
        for capture in filter(None, (theirs, ours)):
            if method not in (None, capture.table.method, capture.table.method.partition("#")[0]):
                raise InputError(f"{capture.origin} is of the method {capture.table.method!r}")
        subject: Subject
        if ours:
            if inputs is not None and not is_nested(inputs):
                raise InputError(f"{ours.origin} holds its own inputs; give none")
            subject = ours
        else:
            options: dict[str, Any] = {"device": device, "memory_budget": memory_budget}
            program = stack.enter_context(
                runtime_shim.load(file, data=data, verify=verify, **options)
            )
            method = theirs.table.method if theirs else method or "forward"
            given = theirs.inputs if theirs and inputs is None else inputs
            subject = LiveRun(program, method, flat_inputs(given, program, method))
        reference: Reference
        if theirs:
            reference = CaptureReference(theirs, subject)
        else:
            from vkpte.debugging.models import eager_reference

            reference = eager_reference(model, subject, inputs)
        return Judge(reference, subject, tolerance).run()


def _open_capture(side: Any, stack: contextlib.ExitStack) -> Capture | None:
    if isinstance(side, str | os.PathLike) and (is_capture(side) or str(side).endswith(".npz")):
        return stack.enter_context(Capture(side))
    return None


def flat_inputs(inputs: Any, program: runtime_shim.Program, method: str) -> Any:
    if is_nested(inputs):
        return leaves(inputs)
    if isinstance(inputs, Mapping):
        # A file from another exporter numbers its inputs.
        specs = program.signature(method).inputs
        is_numbered = all(spec.name == f"input_{at}" for at, spec in enumerate(specs))
        if is_numbered and "input_0" not in inputs:
            return list(inputs.values())
    return () if inputs is None else inputs
