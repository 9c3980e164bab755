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
from serialization.extras.adapters import DOWN, ROW_NORMS, UP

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
_EMBEDDING_NAMES = {".lora_embedding_A": DOWN, ".lora_embedding_B": UP}
# A multimodal model has its decoder one level deeper than the text model that a file may hold.
_TEXT_HALF = re.compile(r"\b(language|text)_model\.")
_TOWER = re.compile(r"\w*(vision|visual|image|audio|speech|projector|connector)\w*")
_NORM_TOLERANCE = 0.01  # A base model that was loaded in bfloat16 is this close.
_ROWS_AT_ONCE = 1024


def room_in(replaceable: Mapping[str, ValueSpec]) -> dict[str, Any]:
    """The shape of each weight that an adapter may fill."""
    pairs = (name.removesuffix(DOWN) for name in replaceable if name.endswith(DOWN))
    names = [layer + end for layer in pairs if layer + UP in replaceable for end in (DOWN, UP)]
    shapes: dict[str, Any] = {name: replaceable[name].shape for name in names}
    return {name: shape for name, shape in shapes.items() if len(shape) == 2}


def read_adapter(
    folder: Path, room: Mapping[str, Any], objects: Mapping[str, bytes]
) -> dict[str, np.ndarray]:
    """Its weights with their scale, padded with zeros to the file's rank."""
    config, path = _config(folder / _CONFIG), folder / _WEIGHTS
    if not path.exists() and path.with_suffix(".bin").exists():
        raise UnsupportedError(f"{folder} has a pickle; save it with safe_serialization=True")
    saved, own_names = _for_this_file(path, room, objects)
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
        alpha = _alpha(config, own_names[layer], folder)
        scale = alpha / (math.sqrt(rank) if config["use_rslora"] else rank)
        weights[layer + DOWN] = _padded(down, room[layer + DOWN])
        weights[layer + UP] = _padded(up, room[layer + UP]) * np.float32(scale)
    return weights


def _for_this_file(
    path: Path, room: Mapping[str, Any], objects: Mapping[str, bytes]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The low-rank weights by their names in the file, and the adapter's name for each layer."""
    layers = [name.removesuffix(DOWN) for name in room if name.endswith(DOWN)]
    layers += [name.removesuffix(ROW_NORMS) for name in objects if name.endswith(ROW_NORMS)]
    in_file = {_TEXT_HALF.sub("", layer): layer for layer in layers}
    parts = {part for layer in layers for part in layer.split(".")}
    saved, own_names = {}, {}
    for name, values in read_named_tensors(path).items():
        name = name.removeprefix(_PREFIX)
        if (tower := _TOWER.search(name)) and tower[0] not in parts:
            continue
        ends = (*_EMBEDDING_NAMES, DOWN, UP, ".base_layer.weight", ".weight", "")
        end = next(each for each in ends if name.endswith(each))
        own, end = name.removesuffix(end), _EMBEDDING_NAMES.get(end, end)
        layer = in_file.get(_TEXT_HALF.sub("", own), own)
        if layer + end in room:
            saved[layer + end], own_names[layer] = values, own
        elif end in (DOWN, UP):
            raise InputError(
                f"{path} has {name!r}, and the model has no room there; it has room in layers "
                f"such as {layers[0]!r}, and in a new export's head and embedding"
            )
        elif not (end and _is_base(values, objects.get(layer + ROW_NORMS, b""))):
            raise UnsupportedError(
                f"{path} has {name!r}, which is neither lora_A, lora_B nor the model's own weight"
            )
    if not saved:
        raise InputError(f"{path} holds no weights for the layers of this model")
    return saved, own_names


def _is_base(matrix: np.ndarray, norms: bytes) -> bool:
    if matrix.ndim != 2 or not matrix.size or len(norms) != 4 * len(matrix):
        return False
    blocks = (matrix[at : at + _ROWS_AT_ONCE] for at in range(0, len(matrix), _ROWS_AT_ONCE))
    own = np.concatenate([np.linalg.norm(block.astype(np.float32), axis=1) for block in blocks])
    return bool(np.allclose(own, np.frombuffer(norms, "<f4"), _NORM_TOLERANCE, 1e-6))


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
