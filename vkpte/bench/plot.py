"""The memory benchmark's timeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from serialization.io.atomic import atomic_write

_MIB = 2**20
_STYLES: dict[str, dict[str, Any]] = {
    "named data": {"color": "#0072B2", "linewidth": 2.2},
    "C player": {"color": "#CC79A7", "linewidth": 2.2},
    "budget": {"color": "#009E73", "linewidth": 2.2},
    "inline, lazy": {"color": "#E69F00", "linewidth": 1.2},
    "inline, read whole": {"color": "#D55E00", "linewidth": 1.2},
}


def plot_timelines(path: Path, results: Sequence[dict[str, Any]], device: str) -> None:
    """One panel for each model: RSS from `load()` to the first result."""
    columns = min(len(results), 3 if len(results) > 4 else 2)
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(max(7, 5 * columns), 3.3 * rows + 0.4), layout="constrained")
    figure.suptitle(f"Memory from load() to the first result, on {device}", fontsize=11)
    for position, result in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, position)
        for run in result["runs"]:
            style = next(s for name, s in _STYLES.items() if run["variant"].startswith(name))
            times, sizes = zip(*run["timeline"], strict=True)
            ratio = "" if run["ratio"] is None else f": {run['ratio']:.2f}x"
            trivial_peak = run["peak_rss"] - run["added_rss"]
            added = [(size - trivial_peak) / _MIB for size in sizes]
            axes.plot(times, added, label=run["variant"] + ratio, **style)
        weights = (result["weight_bytes"] + result["state_bytes"]) / _MIB
        axes.axhline(weights, color="gray", linestyle=":", label=f"weights: {weights:.0f} MiB")
        axes.set_title(result["model"], parse_math=False)
        axes.set(xlabel="seconds", ylabel="RSS above a trivial model's, MiB")
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, framealpha=0.85)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=110)
