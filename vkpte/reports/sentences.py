"""The summaries that the terminal and the page share."""

from runtime_shim.debugging import Footprint, Profile
from vkpte.debugging.results import Comparison
from vkpte.output import size_text
from vkpte.reports.tables import snr_text


def memory_lines(footprint: Footprint) -> list[str]:
    sizes = {"weights": footprint.weights, "activations": footprint.activations}
    sizes |= {"state": footprint.state} if footprint.state else {}
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in sizes.items())
    peak = "at least " * bool(footprint.unplanned) + size_text(footprint.peak)
    return [
        f"Predicted peak device memory, at the largest shapes: {peak} ({parts})",
        *(f"  Not planned: {reason}" for reason in footprint.unplanned),
    ]


def time_lines(profile: Profile) -> list[str]:
    seconds, clock = profile.gpu_seconds, "timestamps" if profile.clock == "gpu" else "host clock"
    flops, size = (sum(getattr(c, name) for c in profile.calls) for name in ("flops", "bytes"))
    rates = (
        f", {flops / seconds / 1e9:.1f} GFLOP/s, {size / seconds / 1e9:.1f} GB/s" if seconds else ""
    )
    return [
        f"Run: {_ms(profile.run_seconds)} on {profile.device}, the median of {profile.runs}",
        f"In kernels: {_ms(seconds)} by {clock}{rates}",
        "Set-up: " + ", ".join(f"{name} {_ms(taken)}" for name, taken in profile.setup.items()),
    ]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds >= 0.01 else 3}f} ms"


def output_lines(comparison: Comparison) -> list[str]:
    return [
        f"Output {row.operator!r}: largest error {error.max_error:.2g}, "
        f"SNR {snr_text(error.snr_db)}{' dB' * bool(error.mse)}, cosine {error.cosine:.5f}"
        + (f", {error.nans:,} NaN" if error.nans else "")
        for row in comparison.outputs
        if (error := row.accumulated)
    ]


def verdict_line(comparison: Comparison) -> str:
    if (row := comparison.first_divergence) is None:
        counts = f"{len(comparison.operators)} operators and {len(comparison.outputs)} outputs"
        return f"No divergence in {counts}"
    if row.delegate is None:
        place = f"the output {row.operator!r}"
    elif row.module is None:
        place = f"call {row.call} of the delegate at instruction {row.delegate}, {row.operator}"
    else:
        place = f"{row.operator} in {repr(row.module) if row.module else 'the model itself'}"
    return f"First divergence: {place}{f' ({row.source})' * bool(row.source)}: {row.reason}"
