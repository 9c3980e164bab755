"""What an encoder reads: a text, an image or speech, and what the file needs to prepare it."""

import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from serialization import ExportError
from vkpte.picture_prompts import OBJECT as IMAGE
from vkpte.seq2seq import whisper
from vkpte.seq2seq.methods import TEXT
from vkpte.sources import media
from vkpte.sources.image_steps import image_steps
from vkpte.sources.made_up import image_shape
from vkpte.speech.settings import OBJECT as SPEECH

_TOKENS = 24


@dataclass(frozen=True)
class SourceReader:
    sample: torch.Tensor
    objects: dict[str, bytes] = field(default_factory=dict)
    applied: Collection[str] = ()
    """The fields of the generation config that those objects hold."""


def reader_of(model: Any, tokenizer: Any, preprocessor: Any, context: int) -> SourceReader:
    kind = model.main_input_name
    if kind == TEXT:
        return _text(model, tokenizer, min(_TOKENS, context))
    if preprocessor is None:
        raise ExportError(f"it has no preprocessor to make its {kind}")
    if kind == "pixel_values":
        encoder = getattr(model.config, "encoder", model.config)
        steps = image_steps(preprocessor, image_shape(encoder)[0])
        sample = torch.from_numpy(steps.apply(media.image(0, 480, 640)))[None]
        return SourceReader(sample, {IMAGE: json.dumps(dataclasses.asdict(steps)).encode()})
    settings, sample = whisper.read_speech(model, preprocessor)
    return SourceReader(sample, {SPEECH: settings.to_bytes()}, whisper.FIELDS)


def _text(model: Any, tokenizer: Any, count: int) -> SourceReader:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = tokenizer(media.passage(0, count))["input_ids"][-count:] if tokenizer else []
    if len(tokens) > 1 and max(tokens) < vocabulary:
        return SourceReader(torch.tensor([tokens]))
    random = torch.Generator().manual_seed(0)
    return SourceReader(torch.randint(vocabulary, (1, count), generator=random))
