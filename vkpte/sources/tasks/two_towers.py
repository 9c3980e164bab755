"""A model of images and text, such as CLIP, as one module for each half."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from serialization.errors import ExportError
from vkpte.sources.examples import agree
from vkpte.sources.made_up import Tensors
from vkpte.sources.sharing import shallow_twin
from vkpte.tasks.record import EMBEDDING, IMAGE_AND_TEXT, TaskRecord


def _unit(features: Any) -> dict[str, Tensor]:
    return {EMBEDDING: functional.normalize(features.pooler_output, dim=-1)}


def _embed_image(self: Any, pixel_values: Tensor) -> dict[str, Tensor]:
    return _unit(self.get_image_features(pixel_values=pixel_values))


def _embed_text(
    self: Any, input_ids: Tensor, attention_mask: Any = None, token_type_ids: Any = None
) -> dict[str, Tensor]:
    given = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
    others = {name: value for name, value in given.items() if value is not None}
    return _unit(self.get_text_features(input_ids=input_ids, **others))


def has_two_towers(model: Any) -> bool:
    return all(hasattr(model, f"get_{kind}_features") for kind in ("image", "text"))


def towers_of(model: Any) -> dict[str, Any]:
    """By the kind of item. Each gives the embedding of unit length that `forward` gives."""
    towers, kind = {}, type(model)
    for name, forward in ("image", _embed_image), ("text", _embed_text):
        towers[name] = shallow_twin(model)
        members = {"forward": forward, "__module__": kind.__module__}
        towers[name].__class__ = type(kind.__name__, (kind,), members)
    return towers


def scoring(model: Any, towers: dict[str, Any], text: Tensors, pixels: Tensor) -> TaskRecord:
    """How the model scores an image against a text. The activation is its pipeline's."""
    activation = "sigmoid" if is_siglip(model) else "softmax"
    task = TaskRecord(IMAGE_AND_TEXT, output=EMBEDDING, activation=activation)
    if (scale := getattr(model, "logit_scale", None)) is not None:
        bias = float(getattr(model, "logit_bias", 0))
        task = dataclasses.replace(task, logit_scale=float(scale.exp()), logit_bias=bias)
    image, words = towers["image"](pixels)[EMBEDDING], towers["text"](**text)[EMBEDDING]
    own = model(**text, pixel_values=pixels)
    expected = [own.get(name) for name in ("image_embeds", "text_embeds", "logits_per_image")]
    if any(each is None for each in expected) or not (
        agree([image, words], expected[:2])
        and torch.allclose(
            image @ words.T, (expected[2] - task.logit_bias) / task.logit_scale, 0, 1e-4
        )
    ):
        raise ExportError("its scores are not the scaled cosines of one embedding from each tower")
    return task


def is_siglip(model: Any) -> bool:
    """Such a model scores each label alone, and was trained on texts padded to its full length."""
    return "siglip" in model.config.model_type
