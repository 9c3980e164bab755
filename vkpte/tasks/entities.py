"""From each token's scores to entities, in the forms of transformers' token classification."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Encoding

from vkpte.tasks.texts import TextEncoder

_OUTSIDE = "O"

# How a word's scores follow from those of its tokens.
_WORD_SCORES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "first": lambda scores: scores[0],
    "max": lambda scores: scores[scores.max(axis=1).argmax()],
    "average": lambda scores: scores.mean(axis=0),
}
AGGREGATIONS = ("none", "simple", *_WORD_SCORES)


@dataclass(frozen=True)
class _Span:
    """A token, or a word."""

    text: str
    start: int
    end: int
    scores: np.ndarray
    index: int = 0
    is_inside_word: bool = False


def find_entities(
    encoder: TextEncoder,
    text: str,
    encoding: Encoding,
    scores: np.ndarray,
    labels: Sequence[str],
    aggregation: str,
) -> list[dict[str, Any]]:
    """In the order of the text. `start` and `end` count its characters."""

    def label(span: _Span) -> str:
        return labels[int(span.scores.argmax())]

    def joined(spans: list[_Span]) -> str:
        pieces, decoder = [span.text for span in spans], encoder.tokenizer.decoder
        return str(decoder.decode(pieces)) if decoder is not None else " ".join(pieces)

    def kind(span: _Span) -> str:
        return label(span)[2:] if label(span).startswith(("B-", "I-")) else label(span)

    spans = list(_tokens(encoder, text, encoding, scores))
    if aggregation == "none":
        return [
            {"entity": label(span), "score": float(span.scores.max()), "index": span.index}
            | {"word": span.text, "start": span.start, "end": span.end}
            for span in spans
            if label(span) != _OUTSIDE
        ]
    if merge := _WORD_SCORES.get(aggregation):
        spans = [
            _Span(joined(run), run[0].start, run[-1].end, merge(np.stack([s.scores for s in run])))
            for run in _runs(spans, lambda _, span: span.is_inside_word)
        ]
    runs = _runs(spans, lambda a, b: kind(a) == kind(b) and not label(b).startswith("B-"))
    return [
        {"entity_group": name, "score": float(np.mean([span.scores.max() for span in run]))}
        | {"word": joined(run), "start": run[0].start, "end": run[-1].end}
        for run in runs
        if (name := label(run[0]).split("-", 1)[-1]) != _OUTSIDE
    ]


def as_labels(entities: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same in the form that every classifier gives: with a `label`, and best first."""
    return [
        {"label": entity.get("entity", entity.get("entity_group"))}
        | {key: entity[key] for key in ("score", "word", "start", "end")}
        for entity in sorted(entities, key=lambda entity: -entity["score"])
    ]


def _tokens(
    encoder: TextEncoder, text: str, encoding: Encoding, scores: np.ndarray
) -> Iterator[_Span]:
    marks_pieces = getattr(encoder.tokenizer.model, "continuing_subword_prefix", None)
    rows = zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True)
    for index, (token, (start, end), is_special) in enumerate(rows):
        if is_special:
            continue
        piece = encoder.tokenizer.id_to_token(token) or ""
        if token == encoder.steps.unknown_id:
            piece, is_inside = text[start:end], False
        elif marks_pieces:
            is_inside = len(piece) != end - start
        else:
            is_inside = start > 0 and " " not in text[start - 1 : start + 1]
        yield _Span(piece, start, end, scores[index], index, is_inside)


def _runs(spans: list[_Span], continues: Callable[[_Span, _Span], bool]) -> list[list[_Span]]:
    runs: list[list[_Span]] = []
    for span in spans:
        if runs and continues(runs[-1][-1], span):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs
