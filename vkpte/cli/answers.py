"""A pipeline's answers, as `vkpte run` prints them for people."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from vkpte.output import print_table, say

_LABELS = 5
_VALUES = 5
_WIDTH = 60

_Table = tuple[list[str], list[list[Any]]]


def print_answers(
    items: Sequence[Any], answers: Sequence[dict[str, Any]], is_cut: bool, has_task: bool
) -> None:
    """`is_cut` says that the user chose how many labels to see."""
    table = partial(_table, is_cut=is_cut) if has_task else output_table
    if has_task and len(answers) == 1 and "text" in answers[0]:
        for line in answers[0]["text"].strip().split("\n"):
            say(line)
        return
    pairs = list(zip(items, answers, strict=True))
    if all(isinstance(a, tuple) and len(b.get("labels", ())) == 1 for a, b in pairs) and not is_cut:
        # These are a reranker's scores, so the best passage comes first.
        pairs.sort(key=lambda pair: -pair[1]["labels"][0]["score"])
    has_one_query = len({item[0] if isinstance(item, tuple) else None for item in items}) == 1
    columns, rows = table(answers[0])[0], []
    for item, answer in pairs:
        name = " / ".join(item[has_one_query:]) if isinstance(item, tuple) else str(item)
        if len(name) > _WIDTH and isinstance(item, str | tuple):
            name = f"{name[: _WIDTH - 3]}..."
        rows += [[name] * (len(items) > 1) + row for row in table(answer)[1]]
    if rows:
        print_table(["Input"] * (len(items) > 1) + columns, rows)
    else:
        say("No objects." if "objects" in answers[0] else "No entities.")


def _table(answer: Mapping[str, Any], is_cut: bool) -> _Table:
    if "text" in answer:
        return ["Text"], [[answer["text"].strip()]]
    if "embedding" in answer:
        vector = answer["embedding"]
        return [">Size", "Embedding"], [[len(vector), _preview(vector)]]
    if "objects" in answer:
        rows = [[e["label"], f"{e['score']:.4f}", *e["box"].values()] for e in answer["objects"]]
        return ["Object", ">Score", ">xmin", ">ymin", ">xmax", ">ymax"], rows
    if "mask" in answer:
        rows = [[each["label"], each["id"], f"{each['share']:.1%}"] for each in answer["labels"]]
        return ["Label", ">Id", ">Share"], rows
    if "depth" in answer:
        depth = answer["depth"]
        levels = (f"{value:.5g}" for value in np.percentile(depth, [0, 50, 100]))
        return [">Height", ">Width", ">Least", ">Median", ">Greatest"], [[*depth.shape, *levels]]
    if "entities" in answer:
        found = sorted(answer["labels"], key=lambda each: each["start"])
        rows = [[e["word"], e["label"], f"{e['score']:.4f}", e["start"], e["end"]] for e in found]
        return ["Word", "Entity", ">Score", ">Start", ">End"], rows
    labels = answer["labels"][: None if is_cut else _LABELS]
    return ["Label", ">Score"], [[each["label"], f"{each['score']:.4f}"] for each in labels]


def output_table(outputs: Mapping[str, np.ndarray]) -> _Table:
    rows = [[name, f"{a.dtype.name}{list(a.shape)}", _preview(a)] for name, a in outputs.items()]
    return ["Output", "Type", "First values"], rows


def summaries(outputs: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": a.dtype.name, "shape": a.shape, "first": _first(a)}
        for name, a in outputs.items()
    ]


def as_plain(answer: Mapping[str, Any]) -> dict[str, Any]:
    """With lists in place of arrays, for JSON."""
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in answer.items()}


def _first(array: np.ndarray) -> list[Any]:
    """JSON has no infinity or NaN, so those are text."""
    return [
        str(value) if isinstance(value, float) and not np.isfinite(value) else value
        for value in array.flat[:_VALUES].tolist()
    ]


def _preview(array: np.ndarray) -> str:
    values = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in _first(array)]
    return " ".join(values + ["..."] * (array.size > _VALUES))
