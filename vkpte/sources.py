"""Turn a Hugging Face name or folder, or a .pt2 file, into the arguments of `export()`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from serialization.byte_range import StrPath
from serialization.errors import FileError, FormatError, InputError, first_line
from vkpte.pretrained import loading, missing_weights
from vulkan_backend.quiet import quiet

_TOKENS = 128
_DECODER_TOKENS = 16
_SAMPLES = 16000
_IMAGE_SIDE = 224
_SEQUENCES = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "input_values")


@dataclass(frozen=True)
class Source:
    """Use as `export(source.model, source.inputs, path, dynamic_shapes=source.dynamic_shapes)`.

    `inputs` are keyword arguments, and their names become the names of the file's inputs. They
    are None for a .pt2, which is already traced.
    """

    model: Any
    inputs: dict[str, torch.Tensor] | None = None
    dynamic_shapes: dict[str, dict[int, Any]] | None = None
    notes: tuple[str, ...] = ()
    """What a user should know of the checkpoint."""


def load_source(
    source: StrPath,
    *,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    batch: int | None = None,
    length: int | None = None,
    max_batch: int | None = None,
    max_length: int | None = None,
) -> Source:
    """Load a model for inference, in float32 and without a key-value cache.

    Args:
        inputs: example arrays, by name or in the order of `forward`. Made up if absent.
        batch, length: the sizes of made-up inputs. `length` counts tokens, or audio samples.
        max_batch, max_length: make that size dynamic, up to this bound.
    """
    sizes = {"batch": batch, "length": length, "max_batch": max_batch, "max_length": max_length}
    given = [name for name, size in sizes.items() if size is not None]
    for name, size in sizes.items():
        least = 2 if name.startswith("max") else 1
        if size is not None and size < least:
            raise InputError(f"{name} is {size}; it must be at least {least}")
    path = Path(source)
    if path.suffix == ".pt2" and not path.is_dir():
        if given or inputs is not None:
            raise InputError(
                f"{path} is already traced, so {(given or ['inputs'])[0]} cannot be set; "
                "give it to torch.export.export"
            )
        return Source(_load_program(path))
    if inputs is not None and (batch or length):
        raise InputError("give example inputs, or batch and length, but not both")

    model, notes = _load_pretrained(os.fspath(source))
    if inputs is None:
        examples = _make_inputs(model, batch or 1, length, max_length)
    else:
        examples = _name_inputs(model, inputs)
    return replace(_with_dynamic_sizes(model, examples, max_batch, max_length), notes=notes)


def _load_program(path: Path) -> Any:
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    try:
        with quiet():
            return torch.export.load(path)
    except Exception as error:
        cause = first_line(error)
        raise FormatError(f"{path}: not a program from torch.export.save: {cause}") from error


def _load_pretrained(name: str) -> tuple[Any, tuple[str, ...]]:
    if os.path.isfile(name):
        raise InputError(f"{name}: give a .pt2 file, or a Hugging Face model's name or folder")
    with loading(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        # A pre-training head computes a loss, which is of no use for inference.
        heads = [a for a in config.architectures or () if not a.endswith("ForPreTraining")]
        kind = (getattr(transformers, heads[0], None) if heads else None) or transformers.AutoModel
        model, found = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
    # Not an error: an encoder's checkpoint often lacks a pooler that nobody reads.
    problem = missing_weights(name, found)
    notes = (f"{problem}; what depends on them is random",) if problem else ()
    return model.eval().requires_grad_(False), notes


def _make_inputs(
    model: Any, batch: int, length: int | None, max_length: int | None
) -> dict[str, torch.Tensor]:
    config, main = model.config, model.main_input_name
    accepted = inspect.signature(model.forward).parameters
    random = torch.Generator().manual_seed(0)

    def tokens(count: int) -> torch.Tensor:
        vocabulary = config.get_text_config().vocab_size
        return torch.randint(vocabulary, (batch, count), generator=random)

    made = {}
    if main == "input_ids":
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and positions > 0 and max(length or 0, max_length or 0) > positions:
            raise InputError(f"the model has {positions} positions; use a length up to that")
        default = min(n for n in (_TOKENS, max_length, positions) if n and n > 0)
        made[main] = tokens(length or default)
        if "attention_mask" in accepted:
            made["attention_mask"] = torch.ones_like(made[main])
    elif main == "input_values":
        count = length or min(_SAMPLES, max_length or _SAMPLES)
        made[main] = torch.randn(batch, count, generator=random)
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        made[main] = torch.randn(batch, config.num_mel_bins, frames, generator=random)
    elif main != "pixel_values":
        raise InputError(f"cannot make up the input '{main}' of this model; give example inputs")
    if main == "pixel_values" or (main == "input_ids" and _is_two_tower(config, accepted)):
        made["pixel_values"] = torch.randn(batch, *_image_shape(config), generator=random)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        spoken = main != "input_ids"
        made["decoder_input_ids"] = tokens(length if spoken and length else _DECODER_TOKENS)
    elif length and main not in _SEQUENCES:
        raise InputError(f"length cannot be set, because the input '{main}' is not a sequence")
    return made


def _is_two_tower(config: Any, accepted: Mapping[str, Any]) -> bool:
    return "pixel_values" in accepted and "return_loss" in accepted and config.sub_configs


def _image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or _IMAGE_SIDE
    return (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))


def _name_inputs(model: Any, inputs: Mapping[str, Any] | Sequence[Any]) -> dict[str, torch.Tensor]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not isinstance(inputs, Mapping):
        if len(inputs) > len(names):
            raise InputError(f"there are {len(inputs)} inputs, and the model takes {names}")
        inputs = dict(zip(names, inputs, strict=False))
    for name in inputs:
        if name not in names:
            raise InputError(f"the model has no input '{name}'; it takes {', '.join(names)}")
    tensors = {
        name: torch.from_numpy(np.asarray(inputs[name]).copy()) for name in names if name in inputs
    }
    return {name: t.float() if t.dtype == torch.float64 else t for name, t in tensors.items()}


def _with_dynamic_sizes(
    model: Any, inputs: dict[str, torch.Tensor], max_batch: int | None, max_length: int | None
) -> Source:
    if not (max_batch or max_length):
        return Source(model, inputs)
    shapes: dict[str, dict[int, Any]] = {name: {} for name in inputs}
    for name, tensor in inputs.items():
        is_sequence = name.removeprefix("decoder_") in _SEQUENCES and tensor.dim() == 2
        for axis, bound in enumerate((max_batch, max_length if is_sequence else None)):
            if not bound or axis >= tensor.dim():
                continue
            if tensor.shape[axis] > bound:
                raise InputError(
                    f"axis {axis} of '{name}' is {tensor.shape[axis]}, past its bound of {bound}"
                )
            # Unlike a named Dim, this lets tracing relate the inputs' sizes by itself.
            shapes[name][axis] = Dim.DYNAMIC(max=bound)
            if tensor.shape[axis] == 1:
                # Tracing takes a size of 1 to be fixed.
                tensor = inputs[name] = torch.cat([tensor, tensor], axis)
    if max_length and not any(1 in axes for axes in shapes.values()):
        raise InputError("max_length cannot be set, because no input of this model is a sequence")
    return Source(model, inputs, shapes)
