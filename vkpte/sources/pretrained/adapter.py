"""Merges a PEFT adapter into the weights of its base model."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from serialization.errors import ExportError, FileError, first_line
from vkpte.sources.sharing import sharing_tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
"""By an adapter's `task_type`. Its base checkpoint may have been saved with another head."""
_SCORES = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


class Adapter:
    """What a PEFT training run leaves in a folder. `weights` is None if it has none."""

    def __init__(self, config: Path, weights: Path | None) -> None:
        try:
            self.settings = dict(json.loads(config.read_text("utf-8-sig")))
        except (OSError, ValueError, TypeError) as error:
            raise FileError(f"{config}: cannot read it: {first_line(error)}") from None
        self.base = str(self.settings.get("base_model_name_or_path") or "")
        if not self.base:
            raise FileError(f"{config}: it names no base model; set base_model_name_or_path")
        if weights is None:
            raise FileError(f"{config.parent}: it has {CONFIG}, and no {WEIGHTS[0]}")
        self._folder = config.parent

    def shapes(self) -> dict[str, torch.Size]:
        """Those of the base model's weights that the adapter replaces, such as a new head."""
        weights = _peft().load_peft_weights(str(self._folder), device="cpu")
        return {key.removeprefix("base_model.model."): t.shape for key, t in weights.items()}

    def configure(self, config: Any) -> None:
        """Gives the base model's configuration the head that was trained."""
        import transformers

        task = self.settings.get("task_type")
        if task in _HEADS and (kind := getattr(transformers, _HEADS[task]).get(type(config), None)):
            config.architectures = [kind.__name__]
        if task in ("SEQ_CLS", "TOKEN_CLS"):
            heads = [size for name, size in self.shapes().items() if _SCORES.fullmatch(name)]
            if heads and heads[0][0] != config.num_labels:
                config.num_labels = heads[0][0]

    def without_its_own(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """What loading the base model reported, less the weights that the adapter then gave."""
        own = self.shapes()
        return {
            **info,
            "missing_keys": [name for name in info["missing_keys"] if name not in own],
            "mismatched_keys": [each for each in info["mismatched_keys"] if each[0] not in own],
        }

    def applied_to(self, model: Any) -> Any:
        shapes = self.shapes()
        for name, module in model.named_modules():
            if module is model.get_input_embeddings() and isinstance(module, nn.Embedding):
                saved = shapes.get(f"{name}.weight") or shapes.get(f"{name}.base_layer.weight")
                if saved and saved[0] != module.num_embeddings:  # Training added tokens.
                    model.resize_token_embeddings(saved[0], mean_resizing=False)
                break
        peft = _peft()
        config = peft.PeftConfig.from_pretrained(str(self._folder))
        tuned = peft.get_peft_model(model, config)
        fit = tuned.load_adapter(str(self._folder), "default")
        if strays := [*fit.missing_keys, *fit.unexpected_keys]:
            raise ExportError(f"the adapter does not fit {self.base}, as at {strays[0]!r}")
        return _merge(tuned)


def merged(model: Any) -> Any:
    """For a `PeftModel`, a plain model with its active adapters merged. It is left as it was."""
    peft = sys.modules.get("peft")
    return _merge(sharing_tensors(model)) if peft and isinstance(model, peft.PeftModel) else model


def _merge(tuned: Any) -> Any:
    """Adapted layers get new float32 weights, since 16 bits would round much of the change away."""
    if tuned.active_peft_config.is_prompt_learning:
        kind = tuned.active_peft_config.peft_type.value
        raise ExportError(f"a {kind} adapter adds tokens, and cannot be merged into weights")
    for layer in tuned.modules():
        if isinstance(layer, _peft().tuners.tuners_utils.BaseTunerLayer):
            for module in layer.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    if not weight.is_floating_point() or type(weight) is not nn.Parameter:
                        raise ExportError(
                            "an adapter cannot be merged into quantised weights; load it on the "
                            "original model"
                        )
                    setattr(module, name, nn.Parameter(weight.to(torch.float32, copy=True), False))
    try:
        return tuned.merge_and_unload(safe_merge=True).eval().requires_grad_(False)
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise ExportError(f"the adapter cannot be merged: {first_line(error)}") from error


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ExportError("merging an adapter needs peft; install vkpte's [peft] extra") from None
    return peft
