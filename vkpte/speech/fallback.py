"""The measures by which Whisper finds that a window's text is a loop, or a guess."""

import zlib
from collections.abc import Sequence

import numpy as np

from runtime_shim.generation.truncation import candidates
from serialization.extras.generation import MAX_BEAMS, Settings

_LIKELIEST = 4 * MAX_BEAMS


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
        self._last = np.zeros(0)
        self._paths: dict[tuple[int, ...], tuple[list[float], dict[int, float]]] = {}
        """By the ids so far: the log-probabilities of the new ones, and of the likeliest next."""

    def watch(self, ids: Sequence[int], logits: np.ndarray) -> None:
        """Takes the arguments of a logits processor, at each step and for each beam."""
        chosen = self._chosen(ids) if self._paths else []
        if self._sampling.temperature:
            kept, _ = candidates(logits.copy(), self._sampling)
            possible = np.full_like(logits, -np.inf)
            possible[kept] = logits[kept]
            logits = possible
        self._last = log_softmax(logits)
        count = min(_LIKELIEST, len(logits))
        best = np.argpartition(self._last, -count)[-count:]
        self._paths[tuple(ids)] = chosen, dict(zip(best.tolist(), self._last[best], strict=True))

    def mean(self, ids: Sequence[int]) -> float:
        """`ids` are the prompt and the whole reply."""
        return float(np.mean(self._chosen(ids)))

    def _chosen(self, ids: Sequence[int]) -> list[float]:
        """A beam takes one of the likeliest tokens, and sampling follows the last logits."""
        earlier, likeliest = self._paths[tuple(ids[:-1])]
        return [*earlier, likeliest.get(ids[-1], self._last[ids[-1]])]
