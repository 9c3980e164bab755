"""Turns `--calibration-data` into the samples of a model that has no cache."""

from typing import Any

import numpy as np
import torch

from serialization import InputError
from vkpte.files.calibration_data import LENGTH, CalibrationData, text_windows
from vkpte.sources.loader import Source, as_input, name_inputs
from vulkan_backend import Calibration
from vulkan_backend.compat import pytree, sizes
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs


def calibration_of(name: str, source: Source, data: CalibrationData) -> Calibration:
    if data is None:
        raise InputError(
            f"{name} is exported with no cache of a language model, so it cannot write its own "
            "samples; give --calibration-data, a text or a .npz of its inputs"
        )
    if source.inputs is None:
        return Calibration(_for_program(name, source.model, data))
    inputs = name_inputs(
        source.model, _tokens(name, source, data) if isinstance(data, str) else data
    )
    rows = zip(*(tensor.split(1) for tensor in inputs.values()), strict=True)
    # The model is traced once more, so that the samples need not have the file's sizes.
    return Calibration([dict(zip(inputs, row, strict=True)) for row in rows], model=source.model)


def as_windows(data: CalibrationData) -> Any:
    """The same data as `export_causal`'s `calibration`."""
    if data is None or isinstance(data, str):
        return data or True
    if len(data) != 1 or (isinstance(data, dict) and "input_ids" not in data):
        raise InputError("a language model is calibrated on a text, or on one array: input_ids")
    return as_input("input_ids", data["input_ids"] if isinstance(data, dict) else data[0])


def _tokens(name: str, source: Source, text: str) -> dict[str, np.ndarray]:
    assert source.checkpoint
    config, tokenizer = source.model.config, source.checkpoint.tokenizer()
    if tokenizer is None or source.model.main_input_name != "input_ids":
        raise InputError(f"{name} reads no text; give its calibration inputs as a .npz file")
    # Some models keep two of their positions for padding.
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or LENGTH + 2
    ids = text_windows(text, tokenizer, min(LENGTH, positions - 2))
    inputs = {"input_ids": ids}
    if "decoder_input_ids" in (source.inputs or {}):
        inputs["decoder_input_ids"] = np.roll(ids, 1, axis=1)
        inputs["decoder_input_ids"][:, 0] = getattr(config, "decoder_start_token_id", None) or 0
    return inputs


def _for_program(name: str, program: Any, data: CalibrationData) -> list[Any]:
    """The arrays are cut into batches of the size that the program was traced with."""
    inputs = user_inputs(program)
    names = [node.name for node in inputs]
    if isinstance(data, dict) and data.keys() == set(names):
        data = [data[key] for key in names]
    examples = [nodes.example(node) for node in inputs]
    is_batched = all(isinstance(each, torch.Tensor) and each.dim() for each in examples)
    if not (isinstance(data, list) and len(data) == len(names) and is_batched):
        raise InputError(
            f"{name} takes {', '.join(names)}; give a .npy or .npz with a batch of samples for each"
        )
    first = examples[0].shape[0]
    batch = first if sizes.is_static(first) else sizes.example_value(first) or 1
    if len(data[0]) % batch and sizes.is_static(first):
        raise InputError(f"{name} takes batches of {batch}, and there are {len(data[0])} samples")
    parts = [as_input(*pair).split(batch) for pair in zip(names, data, strict=True)]
    calls = (
        pytree.tree_unflatten(flat, program.call_spec.in_spec) for flat in zip(*parts, strict=True)
    )
    return [_one_form(name, *call) for call in calls]


def _one_form(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args and kwargs:
        raise InputError(f"{name} has inputs by position and by name, so it cannot be calibrated")
    return args or kwargs
