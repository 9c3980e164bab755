"""Beam search, with transformers' scores and its rules for stopping."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime_shim.generation.decoder import Decoder
from runtime_shim.generation.sampling import Sampler


@dataclass(frozen=True)
class Beam:
    ids: list[int]
    """The prompt, and the reply so far."""
    score: np.float32
    """The sum of its log-probabilities. Once it has ended, the length penalty is applied."""
    parent: int = 0
    """Which of the last step's beams it continues."""
    stop: str = ""


def search(
    decoder: Decoder,
    prompt: list[int],
    logits: np.ndarray,
    sampler: Sampler,
    reason_to_stop: Callable[[list[int]], str],
    max_tokens: int,
) -> Beam:
    """The best reply. `decoder` holds the prompt, and gave `logits` for it."""
    settings, decoders = sampler.settings, [decoder]
    width, power = settings.num_beams, settings.length_penalty
    running, ended, rows = [Beam(prompt, np.float32(0))], list[Beam](), [logits]
    try:
        for length in range(1, max_tokens + 1):
            candidates = _continuations(running, rows, sampler, reason_to_stop)
            # The candidates past the first `width` only replace those that end here.
            ended += [
                Beam(each.ids, each.score / np.float32(length**power), stop=each.stop)
                for each in candidates[:width]
                if each.stop
            ]
            ended = sorted(ended, key=lambda beam: -beam.score)[:width]
            running = [each for each in candidates if not each.stop][:width]
            if not running:
                break
            if len(ended) == width:
                hoped = max_tokens if settings.early_stopping == "never" and power > 0 else length
                best_hope = running[0].score / np.float32(hoped**power)
                if settings.early_stopping is True or best_hope <= ended[-1].score:
                    break
            _reorder(decoders, [beam.parent for beam in running], decoder)
            rows = [own.feed(b.ids[-1:]) for own, b in zip(decoders, running, strict=False)]
    finally:
        for each in decoders:
            if each is not decoder:
                each.close()
    return ended[0]


def _continuations(
    beams: list[Beam],
    rows: list[np.ndarray],
    sampler: Sampler,
    reason_to_stop: Callable[[list[int]], str],
) -> list[Beam]:
    """The best first. There are enough to go on with, even if each beam takes each stop token."""
    settings = sampler.settings
    each = max(len(settings.stop_tokens) + 1, 2)
    pairs = zip(beams, rows, strict=True)
    scores = np.stack([sampler.beam_scores(row, b.ids, each) + b.score for b, row in pairs])
    found = []
    for place in sampler.choose_several(scores.ravel(), each * settings.num_beams, beams[0].ids):
        parent, token = divmod(int(place), scores.shape[1])
        ids = [*beams[parent].ids, token]
        found.append(Beam(ids, scores[parent, token], parent, reason_to_stop(ids)))
    return found


def _reorder(decoders: list[Decoder], parents: list[int], first: Decoder) -> None:
    """Give each place the text of its parent. A parent's first child takes over its cache."""
    spare = [each for at, each in enumerate(decoders) if at not in parents]
    ordered = []
    for at, parent in enumerate(parents):
        own = decoders[parent]
        if parent in parents[:at]:
            if not spare:
                decoders.append(first.fork(shares_source=True))
            own = spare.pop() if spare else decoders[-1]
            own.copy_from(decoders[parent])
        ordered.append(own)
    decoders[:] = [*ordered, *spare]
