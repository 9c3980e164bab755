"""The page's sortable tables."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from serialization.vk.operator_names import short_name
from vkpte.debugging.alignment import lineage
from vkpte.output import size_text
from vkpte.reports.steps import ReportStep

Value = float | str | None


@dataclass(frozen=True)
class Column:
    title: str
    value: Callable[[Any], Value]
    text: Callable[[Any], str] | None = None
    """How a number is written. A column of names has none."""
    group: str = ""


@dataclass
class ReportTable:
    name: str
    title: str
    columns: list[Column]
    rows: list[Any]
    cells: list[list[tuple[str, str]]] = field(init=False)
    """Each one's text and, for a number, the key that it is sorted by."""

    def __post_init__(self) -> None:
        self.columns = [
            column
            for column in self.columns
            if any(column.value(row) not in (None, "") for row in self.rows)
        ]
        self.cells = [[_cell(column, row) for column in self.columns] for row in self.rows]


def _cell(column: Column, row: Any) -> tuple[str, str]:
    value = column.value(row)
    if value is None or column.text is None:
        return "" if value is None else str(value), ""
    return column.text(value), f"{float(value):.6g}".replace("inf", "Infinity")


def module_text(module: str | None) -> str:
    return "(model)" if module == "" else module or ""


def snr_text(snr: float) -> str:
    return "exact" if snr == math.inf else f"{snr:.1f}"


def _small(value: float) -> str:
    return f"{value:.2g}" if value else "0"


def _error_columns(group: str, kind: str) -> list[Column]:
    def column(title: str, name: str, text: Callable[[Any], str]) -> Column:
        def value(row: tuple[int, ReportStep]) -> Value:
            return getattr(getattr(row[1].errors, kind, None), name, None)

        return Column(title, value, text, group)

    return [
        column("Max", "max_error", _small),
        column("MSE", "mse", _small),
        column("SNR dB", "snr_db", snr_text),
        column("Cosine", "cosine", "{:.5f}".format),
        column("NaN", "nans", str),
    ]


def operator_table(steps: Sequence[ReportStep]) -> ReportTable:
    def of(part: str, name: str, scale: float = 1) -> Callable[[Any], Value]:
        def value(row: tuple[int, ReportStep]) -> Value:
            found = getattr(getattr(row[1], part), name, None)
            return found * scale if found is not None else None

        return value

    def operator(row: tuple[int, ReportStep]) -> str:
        fused = row[1].time.fused if row[1].time else []
        names = [row[1].operator, *fused]
        return " + ".join(map(short_name, names)) + " (CPU)" * row[1].on_cpu

    columns = [
        Column("#", lambda row: row[0], str),
        Column("Module", lambda row: module_text(row[1].module)),
        Column("Operator", operator),
        *_error_columns("Own error", "own"),
        *_error_columns("Accumulated error", "accumulated"),
        Column("ms", of("time", "seconds", 1000), "{:.3f}".format, "Time"),
        Column("GFLOP/s", of("time", "gflops"), "{:.1f}".format, "Time"),
        Column("GB/s", of("time", "gbps"), "{:.1f}".format, "Time"),
        Column("Activations", of("memory", "activations"), size_text),
        Column("Source", lambda row: row[1].source),
    ]
    return ReportTable("operators", "Operators", columns, list(enumerate(steps)))


def module_table(steps: Sequence[ReportStep]) -> ReportTable:
    """Every module with all that is inside it."""
    inside: dict[str, list[ReportStep]] = {}
    for step in steps:
        for module in lineage(step.module):
            inside.setdefault(module, []).append(step)

    def seconds(members: Sequence[ReportStep]) -> float:
        return sum(step.time.seconds for step in members if step.time)

    total = seconds(steps)

    def worst(row: tuple[str, list[ReportStep]]) -> Value:
        errors = (step.errors.own for step in row[1] if step.errors)
        return min((-math.inf if e.stray else e.snr_db for e in errors if e), default=None)

    columns = [
        Column("Module", lambda row: row[0]),
        Column("Calls", lambda row: len(row[1]), str),
        Column("Lowest own SNR dB", worst, snr_text),
        Column("ms", lambda row: seconds(row[1]) * 1000 if total else None, "{:.3f}".format),
        Column("Share", lambda row: seconds(row[1]) / total if total else None, "{:.1%}".format),
    ]
    return ReportTable("modules", "Modules", columns, list(inside.items()))


def weight_table(weights: Sequence[dict[str, Any]]) -> ReportTable:
    columns = [
        Column("Names", lambda weight: ", ".join(weight["names"]) or weight["key"][:12]),
        Column("Type", lambda weight: weight["type"]),
        Column("Size", lambda weight: weight["bytes"], size_text),
        Column("Calls", lambda weight: weight["calls"], str),
        Column("Methods", lambda weight: ", ".join(weight["methods"])),
    ]
    return ReportTable("weights", "Weights", columns, list(weights))
