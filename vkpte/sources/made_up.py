"""The inputs that a model's configuration implies, with random values."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from serialization.errors import InputError

Tensors = dict[str, torch.Tensor]

AUDIO_SAMPLES = 16000
SAMPLE_TOKENS = 128
_DECODER_TOKENS = 16
_IMAGE_SIDE = 224
_SEQUENCES = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "input_values")


def is_sequence(name: str, tensor: torch.Tensor) -> bool:
    """Whether the input's second axis is the one that `length` and `max_length` mean."""
    return name.removeprefix("decoder_") in _SEQUENCES and tensor.dim() == 2


def accepted_inputs(model: Any) -> Mapping[str, Any]:
    return inspect.signature(model.forward).parameters


def made_up_inputs(model: Any, batch: int, length: int | None, max_length: int | None) -> Tensors:
    """In the order of the file's inputs. The main one is absent if its shape cannot be known."""
    config, main = model.config, model.main_input_name
    accepted = accepted_inputs(model)
    random = torch.Generator().manual_seed(0)

    def tokens(count: int) -> torch.Tensor:
        vocabulary = config.get_text_config().vocab_size
        return torch.randint(vocabulary, (batch, count), generator=random)

    def at_most(*limits: int | None) -> int:
        return min(limit for limit in (*limits, max_length) if limit and limit > 0)

    made = {}
    if main == "input_ids":
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and positions > 0 and max(length or 0, max_length or 0) > positions:
            raise InputError(f"the model has {positions} positions; use a length up to that")
        made[main] = tokens(length or at_most(SAMPLE_TOKENS, positions))
        if "attention_mask" in accepted:
            made["attention_mask"] = torch.ones_like(made[main])
    elif main == "input_values":
        made[main] = torch.randn(batch, length or at_most(AUDIO_SAMPLES), generator=random)
    elif main == "input_features" and {"num_mel_bins", "max_source_positions"} <= set(dir(config)):
        frames = 2 * config.max_source_positions
        made[main] = torch.randn(batch, config.num_mel_bins, frames, generator=random)
    if main == "pixel_values" or is_two_tower(model):
        made["pixel_values"] = torch.randn(batch, *image_shape(config), generator=random)
    if config.is_encoder_decoder and "decoder_input_ids" in accepted and not reads_its_end(model):
        wanted = None if main in _SEQUENCES else length
        made["decoder_input_ids"] = tokens(wanted or at_most(_DECODER_TOKENS))
    elif length and main not in _SEQUENCES:
        raise InputError(f"length cannot be set, because the input '{main}' is not a sequence")
    return made


def is_two_tower(model: Any) -> bool:
    takes_both = {"pixel_values", "return_loss"} <= accepted_inputs(model).keys()
    return bool(model.main_input_name == "input_ids" and takes_both and model.config.sub_configs)


def reads_its_end(model: Any) -> bool:
    """Whether it is a classifier like BART's, whose decoder reads the encoder's own text."""
    return bool(model.config.is_encoder_decoder and hasattr(model, "classification_head"))


def image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or _IMAGE_SIDE
    return (getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
