"""`load_source()`: the model, its example inputs and their dynamic sizes."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from serialization.errors import FileError, InputError
from serialization.io.byte_range import StrPath
from vkpte.sources.examples import Examples, make_examples
from vkpte.sources.made_up import (
    SAMPLE_TOKENS,
    Tensors,
    accepted_inputs,
    is_sequence,
    reads_its_end,
)
from vkpte.sources.preprocessors import Preprocessors
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.pretrained.checkpoint import towers_left_out
from vkpte.sources.pretrained.files import HubError
from vkpte.sources.pt2 import load_program
from vkpte.sources.tasks.finding import FoundTask, find_task, no_task
from vkpte.sources.tasks.sentence_modules import is_embedder, static_folder, unapplied_modules
from vkpte.sources.tasks.static import load_static
from vkpte.sources.traceable import keep_sizes_symbolic, read_last_token
from vkpte.tasks.record import EMBED_METHOD
from vulkan_backend import optional

# Tracing takes a dynamic size to be at least 2, so it fixes one whose bound is 2 as well.
_LEAST_BOUND = 3


@dataclass(frozen=True)
class Source:
    """Use as `export(source.model, source.inputs, path, dynamic_shapes=source.dynamic_shapes)`.

    `inputs` are keyword arguments, and their names become the names of the file's inputs. The
    last of them may be marked as optional. They are None for a .pt2, which is already traced.
    """

    model: Any
    inputs: Tensors | None = None
    dynamic_shapes: dict[str, dict[int, Any]] | None = None
    notes: tuple[str, ...] = ()
    """What a user should know of the checkpoint."""
    samples: tuple[Tensors, ...] = ()
    """Calls with which to check the file. The first has the sizes that were asked for."""
    origin: str = "the example inputs"
    """Where the samples come from, in words."""
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """What the file must store to know its task. Pass it on as `objects`."""
    fallback: "Source | None" = None
    """The same with only the dynamic sizes that were asked for, in case the task's do not trace."""
    methods: Mapping[str, Any] = field(default_factory=dict)
    """The modules of the methods that its task needs besides `forward`."""
    task_inputs: frozenset[str] = frozenset()
    """The inputs that its task gives to those."""
    checkpoint: Checkpoint | None = None
    """Where the model came from. None for a .pt2."""

    @property
    def embedder(self) -> Any:
        """For an embedding model, the module of the method `embed`. It takes the same inputs."""
        return self.methods.get(EMBED_METHOD)

    def module(self, method: str) -> Any:
        """The module that a method of the file computes."""
        return self.methods.get(method, self.model)

    def inputs_of(self, method: str) -> Tensors:
        """Those of the inputs that a method takes."""
        inputs = self.inputs or {}
        if method == EMBED_METHOD:
            return inputs
        taken = self.task_inputs & accepted_inputs(self.module(method)).keys()
        return {name: inputs[name] for name in inputs if name in taken}


def load_source(
    source: StrPath | Checkpoint,
    *,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    batch: int | None = None,
    length: int | None = None,
    max_batch: int | None = None,
    max_length: int | None = None,
    task: bool = False,
    dynamic: bool = True,
    spill_folder: Path | None = None,
    revision: str | None = None,
    trust_code: bool = False,
) -> Source:
    """Load a model for inference, in float32 and without a key-value cache.

    Args:
        inputs: example arrays, by name or in the order of `forward`. If absent, the checkpoint's
            preprocessor makes them from a text, image or audio.
        batch, length: the sizes of those. `length` counts tokens, or audio samples.
        max_batch, max_length: make that size dynamic, up to this bound.
        task: find the model's task, for `vkpte.pipeline`. An embedding model gets an `embedder`.
        dynamic: with `task`, sizes that are not given are dynamic where the task needs it.
        spill_folder: keep the weights that loading converts in temporary files there, so that the
            model may be larger than memory.
        revision: a branch, a tag or a commit of a model on the hub.
        trust_code: load a .pt2 that can run code, such as one that holds a pickled object.
    """
    sizes = {"batch": batch, "length": length, "max_batch": max_batch, "max_length": max_length}
    given = [name for name, size in sizes.items() if size is not None]
    for name, size in sizes.items():
        least = 2 if name.startswith("max") else 1
        if size is not None and size < least:
            raise InputError(f"{name} is {size}; it must be at least {least}")
    if not isinstance(source, Checkpoint):
        path = Path(source)
        if path.suffix == ".pt2" and not path.is_dir():
            if revision is not None:
                raise InputError(f"{path} is a file, and only a model on the hub has revisions")
            if given or inputs is not None:
                raise InputError(
                    f"{path} is already traced, so {(given or ['inputs'])[0]} cannot be set; "
                    "give it to torch.export.export"
                )
            return Source(load_program(path, trust_code))
        if path.is_file():
            raise InputError(f"{path}: give a .pt2 file, or a Hugging Face model's name or folder")
        source = open_checkpoint(os.fspath(source), revision, trust_code, spill_folder)
    if inputs is not None and (batch or length):
        raise InputError("give example inputs, or batch and length, but not both")

    checkpoint, name = source, source.name
    if (folder := static_folder(checkpoint)) is not None:
        return _static(checkpoint, folder, inputs, dynamic, **sizes)
    fit = checkpoint.model_with_head(headless_will_do=is_embedder(checkpoint))
    model, notes = fit.model, checkpoint.take_notes()
    if reads_its_end(model):
        read_last_token(model)
    found, bounds, sides = None, (max_batch, max_length), None
    if inputs is None:
        preprocessors = Preprocessors(checkpoint, model)
        if task:
            found = find_task(checkpoint, model, preprocessors)
        if found and dynamic:
            bounds = (
                max_batch or (None if batch else found.max_batch),
                max_length or (None if length else found.max_length),
            )
            if sides := found.sides:
                preprocessors.sides_vary = True
                keep_sizes_symbolic(model)
        examples = make_examples(name, model, preprocessors, batch or 1, length, *bounds)
    else:
        examples = Examples([name_inputs(model, inputs)], "the given inputs")
        if task:
            found = _task_beside_inputs(checkpoint, model)
    notes += examples.notes
    if sample := examples.samples[0]:
        fit.require_weights_for(sample)
        if all(is_sequence(*item) for item in sample.items()) and "input_values" not in sample:
            notes += [f"{name}: {line}" for line in towers_left_out(checkpoint.config)]
    notes += [
        f"{name} is 2, a bound that tracing cannot keep; the file takes up to {_LEAST_BOUND}"
        for name in ("max_batch", "max_length")
        if sizes[name] == 2
    ]
    loaded = Source(
        model, None, None, (), tuple(examples.samples), examples.origin, checkpoint=checkpoint
    )
    if found is None:
        notes = [*unapplied_modules(checkpoint), *notes]
    else:
        if first := examples.samples[0]:
            found = found.for_inputs(first, bounds[1], bool(sides))
        notes += [f"{name}: {line}" for line in found.notes]
        loaded = replace(
            loaded,
            objects=found.objects,
            methods=found.methods,
            task_inputs=frozenset(found.inputs),
        )
    loaded = replace(loaded, notes=tuple(notes))
    asked = _traced(loaded, examples, max_batch, max_length)
    if (bounds == (max_batch, max_length) and not sides) or not (found and found.task.takes):
        return asked
    return replace(_traced(loaded, examples, *bounds, sides), fallback=asked)


def _static(
    checkpoint: Checkpoint, folder: str, inputs: Any, dynamic: bool, **sizes: int | None
) -> Source:
    """It is no transformers model, so it is of use only with its task."""
    model, found = load_static(checkpoint, folder)
    batch, length, max_batch, max_length = sizes.values()
    if dynamic and inputs is None:
        max_batch = max_batch or (None if batch else found.max_batch)
        max_length = max_length or (None if length else found.max_length)
    shape = batch or 1, length or min(SAMPLE_TOKENS, max_length or SAMPLE_TOKENS)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(model.embedding.num_embeddings, shape, generator=random)
    sample = {
        "input_ids": ids,
        "attention_mask": (torch.arange(shape[1]) % 5 < 4).long().expand(shape).clone(),
    }
    examples = Examples([sample], "made-up tokens")
    if inputs is not None:
        examples = Examples([name_inputs(model, inputs)], "the given inputs")
    found = found.for_inputs(examples.samples[0], max_length, False)
    notes = tuple(f"{checkpoint}: {line}" for line in found.notes)
    source = Source(
        model, None, None, notes, tuple(examples.samples), examples.origin, found.objects
    )
    source = replace(source, methods=found.methods, checkpoint=checkpoint)
    return _traced(source, examples, max_batch, max_length)


def open_checkpoint(
    name: str, revision: str | None, trust_code: bool, spill_folder: Path | None
) -> Checkpoint:
    if trust_code:
        raise InputError(f"{name} is no .pt2 file, and a checkpoint's own code is never run")
    return Checkpoint(name, revision, spill_folder)


def _traced(
    source: Source,
    examples: Examples,
    max_batch: int | None,
    max_length: int | None,
    sides: range | None = None,
) -> Source:
    inputs, shapes = _with_dynamic_sizes(examples.samples[0], max_batch, max_length)
    if sides:
        shapes = shapes or {name: {} for name in inputs}
        least, most = sides[0] // sides.step, sides[-1] // sides.step
        dims = [Dim(name, min=least, max=most) for name in ("height", "width")]
        dims = [sides.step * dim if sides.step > 1 else dim for dim in dims]
        for name in inputs.keys() & {"pixel_values", "pixel_mask"}:
            shapes[name] |= zip(range(inputs[name].dim())[-2:], dims, strict=True)
    for name, fill in examples.fills.items():
        like = None if sides and name == "pixel_mask" else next(iter(inputs))
        inputs[name] = optional(inputs[name], fill, like=like)
    return replace(source, inputs=inputs, dynamic_shapes=shapes)


def _task_beside_inputs(checkpoint: Checkpoint, model: Any) -> FoundTask:
    """With example inputs, a damaged preprocessor costs only the task."""
    try:
        return find_task(checkpoint, model, Preprocessors(checkpoint, model))
    except HubError:
        raise
    except FileError as error:
        return no_task(str(error).removeprefix(f"{checkpoint}: "))


def name_inputs(model: Any, inputs: Mapping[str, Any] | Sequence[Any]) -> Tensors:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not isinstance(inputs, Mapping):
        if len(inputs) > len(names):
            raise InputError(f"there are {len(inputs)} inputs, and the model takes {names}")
        inputs = dict(zip(names, inputs, strict=False))
    for name in inputs:
        if name not in names:
            raise InputError(f"the model has no input '{name}'; it takes {', '.join(names)}")
    return {name: as_input(name, np.asarray(inputs[name])) for name in names if name in inputs}


def as_input(name: str, array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise InputError(f"the input '{name}' has dtype {array.dtype.name}; give numbers")
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _with_dynamic_sizes(
    sample: Tensors, max_batch: int | None, max_length: int | None
) -> tuple[Tensors, dict[str, dict[int, Any]] | None]:
    inputs = dict(sample)
    if not (max_batch or max_length):
        return inputs, None
    shapes: dict[str, dict[int, Any]] = {name: {} for name in inputs}
    for name, tensor in inputs.items():
        for axis, bound in enumerate((max_batch, is_sequence(name, tensor) and max_length)):
            if not bound or axis >= tensor.dim():
                continue
            if tensor.shape[axis] > bound:
                raise InputError(
                    f"axis {axis} of '{name}' is {tensor.shape[axis]}, past its bound of {bound}"
                )
            # Unlike a named Dim, this lets tracing relate the inputs' sizes by itself.
            shapes[name][axis] = Dim.DYNAMIC(max=max(bound, _LEAST_BOUND))
            if tensor.shape[axis] == 1:
                # Tracing takes a size of 1 to be fixed.
                tensor = inputs[name] = torch.cat([tensor, tensor], axis)
    if max_length and not any(1 in axes for axes in shapes.values()):
        raise InputError("max_length cannot be set, because no input of this model is a sequence")
    return inputs, shapes
