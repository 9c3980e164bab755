"""Describes a CTC model's feature extractor and tokenizer, and shows that they agree with that."""

import dataclasses
from typing import Any

import numpy as np

from serialization.errors import ExportError
from vkpte.sources import media
from vkpte.tasks.ctc import SpeechSteps


def audio_steps(extractor: Any) -> SpeechSteps:
    """What comes before any model that takes samples."""
    steps = SpeechSteps(int(extractor.sampling_rate), bool(getattr(extractor, "do_normalize", 0)))
    audio = media.audio(0, steps.rate, steps.rate) + np.float32(0.01)
    made = extractor(audio, sampling_rate=steps.rate, return_tensors="np").get("input_values")
    if np.shape(made) != (1, len(audio)) or not np.allclose(made, steps.samples(audio), 0, 1e-5):
        raise ExportError(
            f"its {type(extractor).__name__} does more than normalise the audio, which is not "
            "handled"
        )
    return steps


def speech_steps(extractor: Any, tokenizer: Any, count: int) -> tuple[SpeechSteps, list[str]]:
    """The steps, and the `count` tokens that the model scores."""
    steps = dataclasses.replace(
        audio_steps(extractor),
        blank=str(tokenizer.pad_token),
        delimiter=str(getattr(tokenizer, "word_delimiter_token", "")),
        space=getattr(tokenizer, "replace_word_delimiter_char", " "),
        lower_case=bool(getattr(tokenizer, "do_lower_case", False)),
        joins_punctuation=bool(tokenizer.clean_up_tokenization_spaces),
    )
    tokens = [str(token) for token in tokenizer.convert_ids_to_tokens(list(range(count)))]
    # Every token occurs, alone and repeated, and beside the ones that have a meaning of their own.
    random = np.random.default_rng(0)
    special = [at for at, token in enumerate(tokens) if token in (steps.blank, steps.delimiter)]
    ids = random.permutation([*range(count), *special * count])
    ids = np.repeat(ids, random.integers(1, 3, len(ids))).tolist()
    if steps.transcript(ids, tokens) != tokenizer.decode(ids):
        raise ExportError(
            f"its {type(tokenizer).__name__} writes text in a way that is not handled"
        )
    return steps, tokens
