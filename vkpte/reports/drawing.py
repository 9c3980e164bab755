"""The page's charts and its graph, as SVG paths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vkpte.output import size_text
from vkpte.reports.steps import ReportStep

ROW, LANE = 22, 12
"""The graph's grid, in pixels."""

_MAX_LANES = 32
_ERROR_DECADES = 8


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    path: str


@dataclass(frozen=True)
class Chart:
    """A chart in which each step is one unit wide, and y runs from 0 at the top to 100."""

    name: str
    title: str
    ticks: list[str]
    """The labels of the vertical axis, from the top down."""
    series: list[Series]


def charts(steps: Sequence[ReportStep]) -> list[Chart]:
    return list(filter(None, (_errors(steps), _times(steps), _memory(steps))))


def _errors(steps: Sequence[ReportStep]) -> Chart | None:
    rows = [step.errors for step in steps]
    if not any(rows):
        return None

    def height(relative: float) -> float:
        return 1 + math.log10(relative) / _ERROR_DECADES if relative else 0

    own = [height(row.own.relative) if row and row.own else None for row in rows]
    total = [height(row.accumulated.relative) if row and row.accumulated else None for row in rows]
    wrong = [
        (a if a is not None else b) if row and row.diverges else None
        for row, a, b in zip(rows, own, total, strict=True)
    ]
    series = [
        Series("own", "bars", _bars(own)),
        Series("accumulated", "line", _line(total)),
        Series("diverges", "bars wrong", _bars(wrong)),
    ]
    ticks = ["1", *(f"1e-{power}" for power in range(2, _ERROR_DECADES + 1, 2))]
    return Chart("error", "Relative error by layer", ticks, [s for s in series if s.path])


def _times(steps: Sequence[ReportStep]) -> Chart | None:
    times = [step.time.seconds * 1000 if step.time else None for step in steps]
    if not (most := max(filter(None, times), default=0)):
        return None
    top = _round_up(most)
    bars = _bars([time and time / top for time in times])
    return Chart("time", "Time by layer", _ticks(top, "{:g} ms".format), [Series("", "bars", bars)])


def _memory(steps: Sequence[ReportStep]) -> Chart | None:
    moments = [step.memory for step in steps]
    totals = [m.weights + m.state + m.activations if m else None for m in moments]
    if not (most := max(filter(None, totals), default=0)):
        return None
    unit = 1024 ** int(math.log(most, 1024))
    top = _round_up(most / unit) * unit
    held = [(m.weights + m.state) / top if m else None for m in moments]
    series = [
        Series(
            "live activations", "area upper", _area([total and total / top for total in totals])
        ),
        Series("weights and state loaded so far", "area", _area(held)),
    ]
    return Chart("memory", "Memory timeline (predicted)", _ticks(top, size_text), series)


def _round_up(value: float) -> float:
    scale: float = 10 ** math.floor(math.log10(value))
    return next(step * scale for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * scale >= value)


def _ticks(top: float, text: Callable[[float], str]) -> list[str]:
    return [text(top * quarter / 4) for quarter in range(4, -1, -1)]


def _y(height: float) -> str:
    return f"{100 - 100 * min(max(height, 0), 1):.1f}"


def _bars(heights: Sequence[float | None]) -> str:
    drawn = ((at, height) for at, height in enumerate(heights) if height is not None)
    return "".join(f"M{at}.15 100V{_y(height)}h.7V100z" for at, height in drawn)


def _line(heights: Sequence[float | None]) -> str:
    points = [f"{at}.5 {_y(height)}" for at, height in enumerate(heights) if height is not None]
    return f"M{'L'.join(points)}h0" if points else ""


def _area(heights: Sequence[float | None]) -> str:
    """Each height holds until the next one."""
    edges = "".join(
        f"H{at}V{_y(height)}" for at, height in enumerate(heights) if height is not None
    )
    return f"M0 100{edges}H{len(heights)}V100z"


@dataclass(frozen=True)
class GraphDrawing:
    """One step to a row. A result runs down a lane until its last reader."""

    width: int
    edges: str
    dots: str


def draw_graph(steps: Sequence[ReportStep]) -> GraphDrawing:
    last_reader = {source: at for at, step in enumerate(steps) for source in step.sources}
    lanes: list[int] = []
    busy_until: list[int] = []
    edges, dots = [], []
    for at, step in enumerate(steps):
        ending = [lanes[source] for source in step.sources if last_reader[source] == at]
        free = [lane for lane, until in enumerate(busy_until) if until <= at]
        lane = min(ending or free or [len(busy_until)])
        busy_until[lane : lane + 1] = [last_reader.get(at, at)]
        lanes.append(lane)
        x, y = _x(lane), at * ROW + ROW // 2
        dots.append(f"M{x} {y}h0")
        for source in step.sources:
            start, top = _x(lanes[source]), source * ROW + ROW // 2
            bend = f"V{y - ROW // 2}Q{start} {y} {x} {y}" if start != x else f"V{y}"
            edges.append(f"M{start} {top}{bend}")
    return GraphDrawing(_x(len(busy_until)), "".join(edges), "".join(dots))


def _x(lane: int) -> int:
    return (min(lane, _MAX_LANES) + 1) * LANE
