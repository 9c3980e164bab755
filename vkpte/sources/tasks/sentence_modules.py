"""Reads the modules and settings that sentence-transformers keeps beside a model."""

import contextlib
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import nn

from serialization.errors import ExportError, first_line
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources.tasks.pooling import POOLINGS, DenseLayer, UnitLength

_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_SHARED = "config_sentence_transformers.json"
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
# Settings that are handled only at these values, for the model and for the modules after it.
_MODEL_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_CROSS_ENCODER_USUAL = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_LAYER_USUAL = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


@dataclass
class TextSettings:
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


@dataclass
class CrossEncoderSettings:
    activation: str
    text: TextSettings


@dataclass
class SentenceModules:
    modes: list[str]
    pools_prompt: bool
    layers: list[nn.Module] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    """The modes and the layers, in words."""
    text: TextSettings = field(default_factory=TextSettings)
    width: int | None = None


def later_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The type and the folder of each module that follows the model. Most checkpoints have none."""
    try:
        return [(each["type"], each.get("path", "")) for each in _json(checkpoint, "modules.json")][
            1:
        ]
    except (LookupError, TypeError, AttributeError):
        raise ExportError("modules.json is no list of modules") from None


def unapplied_modules(checkpoint: Checkpoint) -> list[str]:
    """The notes for a file that is exported without them."""
    try:
        later = [str(kind).rpartition(".")[2] for kind, _ in later_modules(checkpoint)]
    except ExportError as error:
        return [f"{checkpoint}: {error}, and is not applied"]
    return [
        f"{checkpoint}: sentence-transformers goes on with {' and '.join(later)}, which the file "
        "leaves to its caller"
    ] * bool(later)


def is_embedder(checkpoint: Checkpoint) -> bool:
    """Whether sentence-transformers pools the model's tokens, whatever head the model has."""
    try:
        return any(_short(str(kind)) == "Pooling" for kind, _ in later_modules(checkpoint))
    except ExportError:
        return False


def read_modules(checkpoint: Checkpoint) -> SentenceModules:
    with _checking_settings():
        return _read_modules(checkpoint)


def static_folder(checkpoint: Checkpoint) -> str | None:
    """Where the table of a static embedding model is. None for any other model."""
    with contextlib.suppress(ExportError, LookupError, TypeError, AttributeError):
        first = _json(checkpoint, "modules.json")[0]
        if _short(first["type"]) == "StaticEmbedding":
            return posixpath.normpath(first.get("path") or ".").removeprefix(".")
    return None


def read_static_modules(checkpoint: Checkpoint) -> SentenceModules:
    with _checking_settings():
        layers = [(_short(kind), folder) for kind, folder in later_modules(checkpoint)]
        return _with_layers(checkpoint, SentenceModules(["mean"], True, steps=["mean"]), layers)


def read_cross_encoder(checkpoint: Checkpoint, config: Any) -> CrossEncoderSettings | None:
    """None for a classifier that sentence-transformers did not save."""
    with _checking_settings():
        shared = dict(_json(checkpoint, _SHARED))
        # CrossEncoder has kept its activation in three places.
        own = getattr(config, "sentence_transformers", None) or {}
        oldest = getattr(config, "sbert_ce_default_activation_function", None)
        path = shared.get("activation_fn") or own.get("activation_fn") or oldest
        if not (path or shared.get("model_type") == "CrossEncoder"):
            return None
        activation = "sigmoid" if config.num_labels == 1 else "none"
        if path:
            if not path.startswith("torch.nn.") or path.rpartition(".")[2] not in _ACTIVATIONS:
                raise ExportError(
                    f"its CrossEncoder has the activation {path!r}, which is not handled"
                )
            activation = _ACTIVATIONS[path.rpartition(".")[2]]
        return CrossEncoderSettings(activation, _text_settings(checkpoint, _CROSS_ENCODER_USUAL))


@contextlib.contextmanager
def _checking_settings() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ExportError(
            f"its sentence-transformers settings are damaged: {type(error).__name__}: {error}"
        ) from error


def _read_modules(checkpoint: Checkpoint) -> SentenceModules:
    (first, folder), *others = [
        (_short(kind), folder) for kind, folder in later_modules(checkpoint)
    ]
    if first != "Pooling":
        raise ExportError(f"sentence-transformers goes on with {first}, which is not handled")
    return _with_layers(
        checkpoint, _pooling(checkpoint, posixpath.join(folder, "config.json")), others
    )


def _with_layers(
    checkpoint: Checkpoint, found: SentenceModules, layers: Iterable[tuple[str, str]]
) -> SentenceModules:
    for kind, folder in layers:
        if kind != "Dropout":
            found.layers.append(_layer(checkpoint, kind, folder))
            found.steps.append(kind.lower())

    found.text = _text_settings(checkpoint, _MODEL_USUAL)
    found.width = int(_json(checkpoint, _SHARED).get("truncate_dim") or 0) or None
    return found


def _text_settings(checkpoint: Checkpoint, usual: Mapping[str, Any]) -> TextSettings:
    found = TextSettings()
    names = (f"sentence_{family}_config.json" for family in _FAMILIES)
    if name := next((name for name in names if checkpoint.files.get(name)), None):
        own = _settings(
            checkpoint, name, ["max_seq_length", "do_lower_case", "unpad_inputs"], usual
        )
        found.max_tokens = int(own.get("max_seq_length") or 0) or None
        found.lower_case = bool(own.get("do_lower_case"))
    shared = _json(checkpoint, _SHARED)
    found.prompts = {name: str(text or "") for name, text in (shared.get("prompts") or {}).items()}
    if default := shared.get("default_prompt_name"):
        found.default_prompt = found.prompts[default]
    return found


def _short(kind: str) -> str:
    """A class from another package keeps its whole name, which matches none of ours."""
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _pooling(checkpoint: Checkpoint, name: str) -> SentenceModules:
    keys = ["embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"]
    if not (config := _settings(checkpoint, name, [*keys, *_OLDER_MODES])):
        raise ExportError(f"{name} is missing, so nothing says how to pool")
    older = [mode for key, mode in _OLDER_MODES.items() if config.get(key)]
    modes = config.get("pooling_mode") or older or "mean"
    modes = [modes] if isinstance(modes, str) else list(modes)
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise ExportError(f"{name} has the pooling mode {unknown[0]!r}, which is not handled")
    return SentenceModules(modes, config.get("include_prompt", True), steps=list(modes))


def _layer(checkpoint: Checkpoint, kind: str, folder: str) -> nn.Module:
    name = posixpath.join(folder, "config.json")
    if kind == "Normalize":
        _settings(checkpoint, name, [])
        return UnitLength()
    if kind == "LayerNorm":
        norm = nn.LayerNorm(_settings(checkpoint, name, ["dimension"])["dimension"])
        _load_weights(nn.ModuleDict({"norm": norm}), checkpoint, folder)
        return norm
    if kind != "Dense":
        raise ExportError(f"sentence-transformers goes on with {kind}, which is not handled")
    keys = ["in_features", "out_features", "bias", "activation_function", "use_residual"]
    config = _settings(checkpoint, name, keys)
    sizes = config["in_features"], config["out_features"]
    path = config.get("activation_function", "torch.nn.Tanh")
    if not (path.startswith("torch.nn.") and hasattr(nn, path.rpartition(".")[2])):
        raise ExportError(f"{name} has the activation {path!r}, which is not one of torch.nn")
    residual = None
    if config.get("use_residual"):
        residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)
    linear = nn.Linear(*sizes, bias=config.get("bias", True))
    dense = DenseLayer(linear, getattr(nn, path.rpartition(".")[2])(), residual)
    _load_weights(dense, checkpoint, folder)
    return dense


def read_weights(checkpoint: Checkpoint, folder: str) -> dict[str, torch.Tensor]:
    safe, pickled = (posixpath.join(folder, n) for n in ("model.safetensors", "pytorch_model.bin"))
    if not (path := checkpoint.files.get(safe) or checkpoint.files.get(pickled)):
        raise ExportError(f"{safe} is missing")
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        return dict(safetensors.torch.load_file(path))
    except MemoryError:
        raise
    except Exception as error:
        name = posixpath.join(folder, path.name)
        raise ExportError(f"cannot load {name}: {first_line(error)}") from error


def _load_weights(layer: nn.Module, checkpoint: Checkpoint, folder: str) -> None:
    try:
        layer.load_state_dict(read_weights(checkpoint, folder))
    except RuntimeError as error:
        raise ExportError(f"cannot load the weights of {folder}: {first_line(error)}") from error


def _settings(
    checkpoint: Checkpoint,
    name: str,
    handled: Iterable[str],
    usual: Mapping[str, Any] = _LAYER_USUAL,
) -> dict[str, Any]:
    """One module's settings. Any that is set and is not handled is refused."""
    config = dict(_json(checkpoint, name))
    for key in sorted(config.keys() - set(handled)):
        if config[key] and config[key] != usual.get(key):
            raise ExportError(f"{name} sets {key} to {config[key]!r:.80}, which is not handled")
    return config


def _json(checkpoint: Checkpoint, name: str) -> Any:
    """Empty if there is no such file."""
    if (path := checkpoint.files.get(name)) is None:
        return {}
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ExportError(f"{name} cannot be read: {error}") from None
