"""From what the user names as the model to the reference for one method."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization import InputError
from serialization.extras.generation import METHOD
from vkpte.debugging.eager import EagerReference, as_tensor
from vkpte.debugging.nesting import is_nested
from vkpte.debugging.reference import Subject
from vkpte.sources import load_source
from vkpte.tasks.record import TASK_METHODS
from vulkan_backend.compat import pytree
from vulkan_backend.compat.quiet import quiet
from vulkan_backend.frontend.capture import capture


def eager_reference(model: Any, subject: Subject, structure: Any = None) -> EagerReference:
    """`structure` is the inputs as the module takes them, if the caller has said."""
    if not isinstance(model, str | os.PathLike):
        return _reference(type(model).__name__, model, subject, structure)
    name = os.fspath(model)
    if name.endswith(".pte"):
        raise InputError(f"{name}: the model comes first, and the .pte file second")
    method = subject.table.method
    inputs: Any = None if name.endswith(".pt2") else {}
    source = load_source(name, inputs=inputs, task=method in TASK_METHODS)
    reference = _reference(name, source.module(method), subject, structure)
    reference.notes += source.notes
    return reference


def _reference(name: str, model: Any, subject: Subject, structure: Any) -> EagerReference:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise InputError(
            f"the model is a {name}; give an nn.Module, an ExportedProgram, a .pt2 file, a Hugging "
            "Face name or a capture"
        )
    if isinstance(model, ExportedProgram):
        return EagerReference(name, model, subject)
    prefix = ""
    is_cached = subject.table.method == METHOD or subject.context is not None
    if is_cached and hasattr(model, "get_output_embeddings"):
        from vkpte.causal.exporter import Cached

        context = subject.context or int(subject.inputs[-1].max()) + 1
        model, prefix = Cached.of(model, max(context, 4)).decode, "model."
    tensors = [as_tensor(value) for value in subject.inputs]
    if is_nested(structure):
        inputs = pytree.tree_unflatten(tensors, pytree.tree_structure(structure))
    else:
        inputs = _arguments(model, dict(zip(subject.input_names, tensors, strict=True)), structure)
    with quiet(), torch.no_grad():
        program = capture(model, inputs)
    return EagerReference(name, program, subject, prefix)


def _arguments(model: Any, inputs: dict[str, Any], structure: Any) -> Any:
    """The inputs by name if the module has those names, as it may take others between them."""
    accepted = inspect.signature(model.forward).parameters
    named = {
        name for name, p in accepted.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    if inputs.keys() <= named:
        return inputs
    if isinstance(structure, Mapping):
        return (
            inputs
            if inputs.keys() == structure.keys()
            else dict(zip(structure, inputs.values(), strict=True))
        )
    return tuple(inputs.values())
