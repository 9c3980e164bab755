"""A pipeline's answers, as `vkpte run` prints them for people."""

from collections.abc import Sequence
from typing import Any

from vkpte.output import print_table, say

_LABELS = 5
_VALUES = 5
_WIDTH = 60

_Table = tuple[list[str], list[list[Any]]]


def print_answers(items: Sequence[Any], answers: Sequence[dict[str, Any]], is_cut: bool) -> None:
    """`is_cut` says that the user chose how many labels to see."""
    if len(answers) == 1 and "text" in answers[0]:
        for line in answers[0]["text"].strip().split("\n"):
            say(line)
        return
    pairs = list(zip(items, answers, strict=True))
    if all(isinstance(a, tuple) and len(b.get("labels", ())) == 1 for a, b in pairs) and not is_cut:
        # These are a reranker's scores, so the best passage comes first.
        pairs.sort(key=lambda pair: -pair[1]["labels"][0]["score"])
    has_one_query = len({item[0] if isinstance(item, tuple) else None for item in items}) == 1
    columns, rows = _table(answers[0], is_cut)[0], []
    for item, answer in pairs:
        name = " / ".join(item[has_one_query:]) if isinstance(item, tuple) else str(item)
        if len(name) > _WIDTH and isinstance(item, str | tuple):
            name = f"{name[: _WIDTH - 3]}..."
        rows += [[name] * (len(items) > 1) + row for row in _table(answer, is_cut)[1]]
    if rows:
        print_table(["Input"] * (len(items) > 1) + columns, rows)
    else:
        say("No entities.")


def _table(answer: dict[str, Any], is_cut: bool) -> _Table:
    if "text" in answer:
        return ["Text"], [[answer["text"].strip()]]
    if "embedding" in answer:
        vector = answer["embedding"]
        values = [f"{value:.5g}" for value in vector[:_VALUES]] + ["..."] * (len(vector) > _VALUES)
        return [">Size", "Embedding"], [[len(vector), " ".join(values)]]
    if "entities" in answer:
        found = sorted(answer["labels"], key=lambda each: each["start"])
        rows = [[e["word"], e["label"], f"{e['score']:.4f}", e["start"], e["end"]] for e in found]
        return ["Word", "Entity", ">Score", ">Start", ">End"], rows
    labels = answer["labels"][: None if is_cut else _LABELS]
    return ["Label", ">Score"], [[each["label"], f"{each['score']:.4f}"] for each in labels]
