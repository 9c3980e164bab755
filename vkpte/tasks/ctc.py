"""What comes before and after a CTC speech model, which scores every token for each frame."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from runtime_shim.media.audio import HIGHEST_RATE, read_audio

_LEAST_VARIANCE = 1e-7
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class SpeechSteps:
    rate: Annotated[int, Meta(gt=0, le=HIGHEST_RATE)]
    normalises: bool
    """Each recording gets a mean of 0 and a variance of 1."""
    blank: str = ""
    """The token that stands for nothing, and separates a letter from its repetition."""
    delimiter: str = ""
    """The token between words."""
    space: str = " "
    """What that token is written as."""
    lower_case: bool = False
    joins_punctuation: bool = False

    def samples(self, item: Any) -> np.ndarray:
        """The model's input, from whatever `read_audio` takes."""
        audio = read_audio(item, self.rate)
        if self.normalises:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + _LEAST_VARIANCE)
        return audio

    def transcript(self, ids: Iterable[int], tokens: Sequence[str]) -> str:
        """The text, from the best token of each frame."""
        runs = (token for token, _ in itertools.groupby(tokens[at] for at in ids))
        spoken = (token for token in runs if token != self.blank)
        text = "".join(self.space if token == self.delimiter else token for token in spoken).strip()
        if self.lower_case:
            text = text.lower()
        for piece in _JOINED if self.joins_punctuation else ():
            text = text.replace(piece, piece.strip())
        return text
