"""Narrows the tokens that sampling may draw, in the order of transformers' processors.

Each rule takes the probabilities of the tokens that are left, and says which of them stay.
"""

import numpy as np

from serialization.extras.generation import Settings

_TOP_H_TOKENS = 100
# Tokens less likely than this, relative to the best, are dropped so that float32 logs are finite.
_NEGLIGIBLE = 1e-36


def candidates(logits: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The ids that may be drawn, and their probabilities. There is always at least one."""
    # Top-k is applied first, so that the other rules need not see the whole vocabulary. Top-h must
    # precede top-k, but it looks only at the best 100 tokens, so then those are taken instead.
    count = _TOP_H_TOKENS if settings.top_h is not None else settings.top_k
    ids = np.flatnonzero(_top_k(logits, count))
    # This is done in place, because allocating an array of this size costs more than the
    # arithmetic.
    weights = logits[ids]
    weights -= weights.max()
    weights /= max(settings.temperature, 1e-30)
    np.exp(weights, out=weights)
    ids, chances = _kept(ids, weights, weights > _NEGLIGIBLE)
    for applies, rule, value in (
        (settings.top_h is not None, _top_h, settings.top_h),
        (settings.top_h is not None, _top_k, settings.top_k),
        (settings.top_p < 1, _top_p, settings.top_p),
        (settings.min_p > 0, _min_p, settings.min_p),
        (settings.typical_p < 1, _typical, settings.typical_p),
        (0 < settings.epsilon_cutoff < 1, _epsilon, settings.epsilon_cutoff),
        (0 < settings.eta_cutoff < 1, _eta, settings.eta_cutoff),
    ):
        if applies and value is not None:
            ids, chances = _kept(ids, chances, rule(chances, value))
    return ids, chances


def _kept(ids: np.ndarray, weights: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not keep.all():
        ids, weights = ids[places := np.flatnonzero(keep)], weights[places]
    weights /= weights.sum()
    return ids, weights


def _top_k(values: np.ndarray, count: float) -> np.ndarray:
    """Keep the `count` best tokens, and any that tie with the last of them."""
    if not 0 < count < len(values):
        return np.ones(len(values), bool)
    return values >= np.partition(values, -int(count))[-int(count)]


def _top_h(chances: np.ndarray, share: float) -> np.ndarray:
    """The best tokens, while they hold no more than this share of the entropy."""
    ranked = np.sort(chances)[::-1]
    entropy = np.cumsum(-ranked * np.log(ranked))
    return _top_k(chances, max(int(np.sum(entropy <= share * entropy[-1])), 1))


def _top_p(chances: np.ndarray, mass: float) -> np.ndarray:
    # Together, the tokens below this bound weigh less than what top-p drops, so they are not
    # sorted.
    bound = min((1 - mass) / len(chances), chances.max())
    ranked = np.sort(chances[chances >= bound])[::-1]
    return chances >= ranked[_enough(ranked, mass)]


def _min_p(chances: np.ndarray, share: float) -> np.ndarray:
    return chances >= share * chances.max()


def _typical(chances: np.ndarray, mass: float) -> np.ndarray:
    """The tokens whose surprise is nearest to the entropy."""
    distance = np.abs(np.log(chances) + _entropy(chances))
    order = distance.argsort()
    return distance <= distance[order[_enough(chances[order], mass)]]


def _epsilon(chances: np.ndarray, least: float) -> np.ndarray:
    return chances >= min(least, chances.max())


def _eta(chances: np.ndarray, cutoff: float) -> np.ndarray:
    return _epsilon(chances, min(cutoff, cutoff**0.5 * np.exp(-_entropy(chances))))


def _entropy(chances: np.ndarray) -> float:
    return float(-np.sum(chances * np.log(chances)))


def _enough(chances: np.ndarray, mass: float) -> int:
    """The index at which the running total reaches `mass`."""
    return min(int(np.searchsorted(chances.cumsum(dtype=np.float64), mass)), len(chances) - 1)
