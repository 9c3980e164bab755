"""From logits to scores, and from scores to labels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": _softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}


def scores_of(logits: np.ndarray, activation: str) -> np.ndarray:
    """In float64, so that a reranker's best passages do not all get a score of 1."""
    return ACTIVATIONS[activation](logits.astype(np.float64))


def best_first(scores: np.ndarray, labels: Sequence[str], count: int | None) -> list[Any]:
    order = np.argsort(-scores, kind="stable")[:count]
    return [{"label": labels[at], "score": float(scores[at])} for at in order]
