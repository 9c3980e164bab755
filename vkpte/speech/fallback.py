"""The measures by which Whisper finds that a window's text is a loop, or a guess."""

import zlib
from collections.abc import Sequence

import numpy as np

from runtime_shim.generation.truncation import candidates
from serialization.extras.generation import Settings


def compression_ratio(tokens: Sequence[int], vocabulary: int) -> float:
    """Of the token ids as bytes, as transformers measures it. A loop compresses well."""
    width = -(-vocabulary.bit_length() // 8)
    content = b"".join(token.to_bytes(width, "little") for token in tokens)
    return len(content) / len(zlib.compress(content))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


class Likelihood:
    """The mean log-probability of one reply's tokens, from the logits that each was chosen by.

    As in transformers, the temperature does not count, and the tokens that sampling ruled out do
    not either.
    """

    def __init__(self, sampling: Settings) -> None:
        self._sampling = sampling
        self._chosen: list[float] = []
        self._last: np.ndarray | None = None

    def watch(self, ids: Sequence[int], logits: np.ndarray) -> None:
        """Takes the arguments of a logits processor, at each step."""
        if self._last is not None:
            self._chosen.append(self._last[ids[-1]])
        if self._sampling.temperature:
            kept, _ = candidates(logits.copy(), self._sampling)
            possible = np.full_like(logits, -np.inf)
            possible[kept] = logits[kept]
            logits = possible
        self._last = log_softmax(logits)

    def mean(self, last_token: int) -> float:
        assert self._last is not None
        return float(np.mean([*self._chosen, self._last[last_token]]))
