"""Reads a LoRA adapter as PEFT saved it, into the room that a file has for one."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runtime_shim.host.named_tensors import read_named_tensors
from runtime_shim.inputs import ValueSpec
from serialization import FileError, FormatError, InputError, UnsupportedError
from serialization.extras.adapters import DOWN, UP

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# These are applied below, or say how the adapter was made. The weights show its layers and ranks.
_UNDERSTOOD = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "task_type"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# The others, such as PiSSA's, change the base model's weights too.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


def room_in(replaceable: Mapping[str, ValueSpec]) -> dict[str, Any]:
    """The shape of each weight that an adapter may fill."""
    pairs = (name.removesuffix(DOWN) for name in replaceable if name.endswith(DOWN))
    names = [layer + end for layer in pairs if layer + UP in replaceable for end in (DOWN, UP)]
    shapes: dict[str, Any] = {name: replaceable[name].shape for name in names}
    return {name: shape for name, shape in shapes.items() if len(shape) == 2}


def read_adapter(folder: Path, room: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Its weights with their scale, padded with zeros to the file's rank."""
    config, path = _config(folder / _CONFIG), folder / _WEIGHTS
    if not path.exists() and path.with_suffix(".bin").exists():
        raise UnsupportedError(f"{folder} has a pickle; save it with safe_serialization=True")
    saved = {name.removeprefix(_PREFIX): value for name, value in read_named_tensors(path).items()}
    if not saved:
        raise InputError(f"{path} holds no weights")
    for name in saved:
        if not name.endswith((DOWN, UP)):
            raise UnsupportedError(f"{path} has {name!r}; only lora_A and lora_B can be loaded")
        if name not in room:
            raise InputError(
                f"{path} has {name!r}, and the model has no room there; it has room in each "
                f"linear layer but the head, such as {next(iter(room)).removesuffix(DOWN)!r}"
            )
    weights = {}
    for layer in {name.removesuffix(DOWN).removesuffix(UP): None for name in saved}:
        if layer + DOWN not in saved or layer + UP not in saved:
            raise FormatError(f"{path} has only one of lora_A and lora_B for {layer!r}")
        down, up = saved[layer + DOWN], saved[layer + UP]
        (most, inputs), (outputs, _) = room[layer + DOWN], room[layer + UP]
        rank = len(down) if down.ndim else 0
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise InputError(
                f"{path}: {layer!r} has {inputs} inputs and {outputs} outputs, and the adapter's "
                f"shapes are {list(down.shape)} and {list(up.shape)}; it is for another model"
            )
        if rank > most:
            raise InputError(
                f"{path}: {layer!r} has rank {rank}, and the model has room for {most}; "
                f"export it with --lora-rank {rank}"
            )
        scale = _alpha(config, layer, folder) / (math.sqrt(rank) if config["use_rslora"] else rank)
        weights[layer + DOWN] = _padded(down, room[layer + DOWN])
        weights[layer + UP] = _padded(up, room[layer + UP]) * np.float32(scale)
    return weights


def _padded(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    padded = np.zeros(shape, np.float32)
    padded[: values.shape[0], : values.shape[1]] = values
    return padded


def _config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(
            f"{path}: cannot read: {error.strerror}; give a PEFT adapter's folder"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise FormatError(f"{path} is not a JSON object")
    config = {"lora_alpha": 8, "use_rslora": False, "bias": "none"} | config
    plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (None, *_PLAIN_STARTS)}
    refused = [name for name, values in plain.items() if config.get(name) not in values]
    for name in (*refused, *(name for name in config if config[name] and name not in _UNDERSTOOD)):
        raise UnsupportedError(
            f"{path} has {name}={config.get(name)!r:.80}; only plain LoRA and rsLoRA can be loaded"
        )
    return config


def _alpha(config: Mapping[str, Any], layer: str, folder: Path) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a layer's path."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
        return float(next(own, config["lora_alpha"]))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise FormatError(f"{folder / _CONFIG}: bad lora_alpha or alpha_pattern: {error}") from None
