"""One HTML page that needs no other file and no network."""

import base64
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2

from runtime_shim.debugging import Footprint, Profile
from runtime_shim.debugging.calls import CallTable
from serialization.io.atomic import atomic_write
from serialization.io.byte_range import StrPath
from serialization.vk.operator_names import short_name
from vkpte.debugging.results import Comparison
from vkpte.output import printable
from vkpte.reports import drawing, tables
from vkpte.reports.steps import list_steps


@dataclass
class Section:
    """One method. Whatever is None is left off the page."""

    table: CallTable
    lines: Sequence[str] = ()
    comparison: Comparison | None = None
    profile: Profile | None = None
    footprint: Footprint | None = None
    alert: str = ""


@dataclass
class Page:
    title: str
    sections: Sequence[Section]
    lines: Sequence[str] = ()
    weights: Sequence[dict[str, Any]] = field(default_factory=list)
    folded: Sequence[str] = ()
    """A collapsed block: its heading, and then the lines that show when it is opened."""


def write_page(path: StrPath, page: Page) -> None:
    files = resources.files(__package__)
    template, style, script = (
        files.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "text": printable,
        "short": short_name,
        "module": tables.module_text,
        "runs": _runs,
    }
    content = environment.from_string(template).render(
        page=page,
        sections=list(map(_laid_out, page.sections)),
        weights=tables.weight_table(page.weights),
        row_height=drawing.ROW,
        style=style,
        script=script,
        # The page's policy lets this one script run, whatever else should get into it.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic_write(path) as file:
        file.write(content.encode())


def _laid_out(section: Section) -> Mapping[str, Any]:
    steps = list_steps(section.table, section.comparison, section.profile, section.footprint)
    wrong = [at for at, step in enumerate(steps) if step.errors and step.errors.diverges]
    return {
        "given": section,
        "steps": steps,
        "wrong": set(wrong),
        "first": wrong[0] if wrong else None,
        "charts": drawing.charts(steps),
        "graph": drawing.draw_graph(steps),
        "operators": tables.operator_table(steps),
        "modules": tables.module_table(steps),
    }


def _runs(columns: Sequence[tables.Column]) -> list[tuple[str, int]]:
    """Each run of columns that share a heading, and its length."""
    return [(group, len(list(run))) for group, run in itertools.groupby(c.group for c in columns)]
