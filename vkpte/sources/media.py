"""A text, an image and audio to give to a preprocessor. Each row of a batch has its own."""

import numpy as np

_QUESTIONS = (
    "When does the ferry leave?",
    "Who looks after the lighthouse?",
    "What do the islanders sell at the market?",
)
_SENTENCES = (
    "The ferry leaves the harbour at seven each morning, and reaches the island before nine.",
    "A retired teacher looks after the lighthouse, whose lamp was first lit in 1874.",
    "On Saturdays the islanders sell wool, honey and smoked fish at the market.",
    "Storms can close the crossing for days, so most families keep a full cellar.",
    "In spring, visitors come to count the birds that nest on the northern cliffs.",
)
_ENDING = (
    "Last winter the council voted to build a bridge, though nobody knows who will pay for it.",
    "The older fishermen fear that cars will ruin the place, while the young want work in town.",
    "For now the engineers are still measuring the depth of the channel.",
)


def question(row: int) -> str:
    return _QUESTIONS[row % len(_QUESTIONS)]


def passage(row: int, words: int) -> str:
    """Whole sentences, with at least this many words."""
    shortest = min(len(sentence.split()) for sentence in _SENTENCES)
    count = words // shortest + 1
    return " ".join(_SENTENCES[(row + at) % len(_SENTENCES)] for at in range(count))


def story() -> str:
    """About 140 tokens in which no sentence comes twice."""
    return " ".join(_SENTENCES + _ENDING)


def image(row: int, height: int, width: int) -> np.ndarray:
    """A sun over a striped hill, with some grain, as RGB bytes."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    image = np.stack([90 + 110 * y, 140 + 80 * y, 235 - 20 * y], axis=-1)
    image[np.hypot(x - 0.5 - 0.2 * np.cos(row), y - 0.3) < 0.12] = (250, 215, 70)
    hill = y > 0.6 + 0.1 * np.sin(5 * x + row)
    image[hill] = np.outer(1 + 0.3 * np.sin(60 * (x + y)[hill]), (60, 130, 50))
    image += np.random.default_rng(row).normal(0, 6, image.shape)
    return image.clip(0, 255).astype(np.uint8)


def audio(row: int, samples: int, rate: int) -> np.ndarray:
    """A hum that rises and falls like speech, over a little noise."""
    time = np.arange(samples) / rate
    pitch = 120 + 30 * (row % 4) + 25 * np.sin(2 * np.pi * 1.5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 13))
    noise = np.random.default_rng(row).normal(0, 0.01, samples)
    return np.asarray(0.1 * voice * (1.1 - np.cos(2 * np.pi * 4 * time)) + noise, np.float32)
