"""Runs a checkpoint's tokenizer, image processor and feature extractor on our own samples."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from serialization.errors import ExportError, first_line
from vkpte.sources import media
from vkpte.sources.made_up import AUDIO_SAMPLES, Tensors, accepted_inputs, image_shape
from vkpte.sources.pretrained import Checkpoint

TEXT, IMAGES, AUDIO = "tokenizer", "image processor", "feature extractor"

# How each kind is loaded, and the inputs for which a model needs it.
_KINDS = {
    TEXT: (Checkpoint.tokenizer, {"input_ids", "decoder_input_ids"}),
    IMAGES: (Checkpoint.image_processor, {"pixel_values", "flattened_patches"}),
    AUDIO: (Checkpoint.feature_extractor, {"input_values", "input_features"}),
}
_SPECIAL_TOKENS = 8
"""Room for the special tokens that a tokenizer adds, which it cannot truncate."""


class Preprocessors:
    """Those of a checkpoint's preprocessors that its model has a use for."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._source, self._config = checkpoint.name, model.config
        self._accepted = accepted_inputs(model)
        self._is_timm = bool(getattr(model.config, "pretrained_cfg", None))
        self.sides_vary = False
        """Whether the file takes any size that the image processor makes."""
        self.parts: dict[str, Any] = {}
        for kind, (load, inputs) in _KINDS.items():
            if inputs & self._accepted.keys() and (part := load(checkpoint)) is not None:
                self.parts[kind] = part
        self.notes = checkpoint.take_notes()

    def require(self, kind: str) -> Any:
        if kind not in self.parts:
            raise ExportError(f"it has no usable {kind}")
        return self.parts[kind]

    def run(self, template: Tensors, batch: int, *, padded: bool = False) -> Tensors:
        """The preprocessors' outputs that the model takes, with the lengths that `template` has.

        Every row of text but the first ends in padding. With `padded`, the first does too, and
        images whose sides vary are tall.
        """
        steps: dict[str, Callable[[Any], Mapping[str, Any]]] = {
            TEXT: lambda part: self._text(part, template, batch, padded),
            IMAGES: lambda part: self._images(part, batch, tall=padded),
            AUDIO: lambda part: _audio(part, template, batch),
        }
        made: Tensors = {}
        for kind, part in list(self.parts.items()):
            try:
                given = steps[kind](part)
                made |= {k: torch.as_tensor(v) for k, v in given.items() if k in self._accepted}
            except MemoryError:
                raise
            except Exception as error:
                self._give_up(kind, error)
        return {name: t.float() if t.is_floating_point() else t for name, t in made.items()}

    def _give_up(self, kind: str, error: BaseException) -> None:
        self.parts.pop(kind, None)
        self._note(f"its {kind} cannot be used: {first_line(error)}")

    def _note(self, text: str) -> None:
        if (line := f"{self._source}: {text}") not in self.notes:
            self.notes.append(line)

    def _text(self, tokenizer: Any, template: Tensors, batch: int, padded: bool) -> Tensors:
        made: Tensors = {}
        if "input_ids" in self._accepted:
            length = template["input_ids"].shape[1] if "input_ids" in template else 16
            rows = [_tokenise(tokenizer, row, length, padded or row > 0) for row in range(batch)]
            made = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
        if "decoder_input_ids" in template:
            length = template["decoder_input_ids"].shape[1]
            rows = [_tokenise(tokenizer, row + 1, length, False) for row in range(batch)]
            ids = made["decoder_input_ids"] = torch.tensor([row["input_ids"] for row in rows])
            if (start := getattr(self._config, "decoder_start_token_id", None)) is not None:
                ids[:, 0] = start
        known = getattr(self._config.get_text_config(), "vocab_size", None)
        largest = max((int(t.max()) for name, t in made.items() if "input_ids" in name), default=0)
        if known and largest >= known:
            raise ValueError(f"it gives the token {largest}, and the model has {known} tokens")
        return made

    def _images(self, processor: Any, batch: int, tall: bool) -> Mapping[str, Any]:
        from PIL import Image

        channels, *usual = image_shape(self._config)

        def process(count: int, height: int, width: int) -> Any:
            arrays = [media.image(row, height, width) for row in range(count)]
            images = [Image.fromarray(a).convert("L" if channels == 1 else "RGB") for a in arrays]
            return processor(images=images, return_tensors="pt")

        if self.sides_vary:
            return dict(process(batch, *((640, 480) if tall else (480, 640))))
        made = process(batch, 480, 640)
        if "pixel_values" not in made:
            return dict(made)
        size = list(made["pixel_values"].shape[-2:])
        if size != list(process(1, 640, 480)["pixel_values"].shape[-2:]):
            made = process(batch, *usual)
            self._note(
                "its image processor's size depends on the image, and the file takes "
                f"{list(made['pixel_values'].shape[-2:])}; for another size, give example inputs"
            )
        elif size != usual and self._is_timm:
            self._note(f"the file takes images of {size}, as timm makes them")
        elif size != usual and hasattr(self._config, "image_size"):
            self._note(
                f"the file takes images of {size}, as its image processor makes them; for the "
                f"{usual} of config.json, give example inputs"
            )
        return dict(made)


def _tokenise(tokenizer: Any, row: int, length: int, padded: bool) -> dict[str, list[int]]:
    """A question and a passage, as a pair if the tokenizer tells the two apart."""
    padded &= tokenizer.pad_token_id is not None
    used = length - padded * (1 + row % 3) * (length // 5)
    texts = [media.question(row), media.passage(row, used)]
    if "token_type_ids" not in tokenizer.model_input_names:
        texts = [" ".join(texts)]
    encoded = tokenizer(*texts, truncation=True, max_length=max(used, _SPECIAL_TOKENS))
    cut = {name: np.resize(values, used).tolist() for name, values in encoded.items()}
    if used == length:
        return cut
    return dict(tokenizer.pad(cut, padding="max_length", max_length=length, padding_side="right"))


def _audio(extractor: Any, template: Tensors, batch: int) -> Mapping[str, Any]:
    count = template["input_values"].shape[1] if "input_values" in template else AUDIO_SAMPLES
    clips = [media.audio(row, count, extractor.sampling_rate) for row in range(batch)]
    return dict(extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
