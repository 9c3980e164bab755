"""The benchmarks' results, for a terminal."""

from typing import Any

from vkpte.output import print_table, say, size_text

_MIB = 2**20


def say_machine(machine: dict[str, Any]) -> None:
    say(f"{machine['device']}, {machine['driver']}, {machine['cpu_cores']} CPU cores")


def with_gpu_kernels(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for row in rows for each in (row, row.get("gpu_kernels")) if each]


def print_speed(rows: list[dict[str, Any]]) -> None:
    print_table(
        [
            *("Model", "Runtime", ">Median ms", ">Min", ">Max", ">CPU ms", ">vkpte / this"),
            *(">First answer ms", ">Its CPU ms", ">Error", "Note"),
        ],
        [
            (
                row["model"],
                row["runtime"],
                *(f"{row[key] * 1e3:.1f}" for key in ("median_s", "min_s", "max_s")),
                f"{row['processor_s'] * 1e3:.1f}",
                f"{row['vkpte_ratio']:.2f}",
                *(
                    f"{row[key] * 1e3:.0f}" if row[key] else ""
                    for key in ("first_answer_s", "first_answer_processor_s")
                ),
                f"{row['error']:.1e}",
                "past the tolerance; " * (not row["right"]) + row["note"],
            )
            for row in with_gpu_kernels(rows)
        ],
    )


def print_generation(result: dict[str, Any]) -> None:
    forms = {
        "prefill_tokens_per_second": ".1f",
        "decode_tokens_per_second": ".1f",
        "prefill_tokens_per_processor_second": ".1f",
        "decode_tokens_per_processor_second": ".1f",
        "bandwidth_share": ".0%",
        "python_share": ".1%",
        "error": ".1e",
    }
    print_table(
        [
            *("Runtime", "Weights", ">Size", ">Prefill", ">Decode", ">Prefill, CPU"),
            *(">Decode, CPU", ">Bandwidth", ">Python", ">Error"),
        ],
        [
            (
                row["runtime"] + " (past the tolerance)" * (not row.get("right", True)),
                row["weights"],
                size_text(row["weight_bytes"]),
                *(format(row[key], form) if key in row else "" for key, form in forms.items()),
            )
            for row in with_gpu_kernels(result["results"])
        ],
        f"{result['model']}: tokens per second, for a prompt of {result['prompt_tokens']} tokens "
        f"and {result['steps']} steps",
    )
    say("CPU: tokens per second of the processor's time, summed over all threads.")
    say("Bandwidth: decode's weight bytes per second, as a share of the limit below.")


def print_kernels(kernels: dict[str, list[dict[str, Any]]]) -> None:
    print_table(
        ["Model", "Shader", ">Time", ">GFLOP/s", ">GB/s", "Share of its limit"],
        [
            (
                model,
                row["shader"],
                f"{row['time_share']:.0%}",
                f"{row['gflops']:.1f}",
                f"{row['gbps']:.1f}",
                f"{row['limit_share']:.0%} of {row['limit']}",
            )
            for model, rows in kernels.items()
            for row in rows
        ],
        "vkpte's hot kernels",
    )


def print_memory(results: list[dict[str, Any]], trivial: dict[str, Any]) -> None:
    trivial_peak = size_text(trivial["peak_rss"])
    if in_c := trivial["c_player"]:
        trivial_peak += f", or {size_text(in_c['peak_rss'])} in C"
    for result in results:
        runs = result["runs"]
        if runs:
            print_table(
                ["Stage", *(f">{run['variant']}" for run in runs)],
                [
                    (stage["name"], *(_stage_text(run, stage["name"]) for run in runs))
                    for stage in runs[0]["stages"]
                ],
                f"{result['model']}: RSS / device memory, in MiB",
            )
    print_table(
        [
            *("Model", ">Weights", "Measured", ">Added MiB", ">x weights", ">Process MiB"),
            *(">export() ms", ">load() ms", ">Next run ms"),
        ],
        [row for result in results for row in _summary_rows(result)],
        "Peak RSS, with a warm shader cache. Process: all of it. Added: above the built model "
        f"(export) or a trivial model's {trivial_peak} (runs). State counts as weights.",
    )


def _stage_text(run: dict[str, Any], name: str) -> str:
    """The C player has fewer stages, and does not count its device memory."""
    stage: dict[str, Any] = next((each for each in run["stages"] if each["name"] == name), {})
    return " / ".join(f"{stage[key] / _MIB:.1f}" for key in ("rss", "device_bytes") if key in stage)


def _summary_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    state = result["state_bytes"]
    measured = [{"variant": "export", **result["export"]}] if result["export"] else []
    return [
        (
            result["model"],
            size_text(result["weight_bytes"]) + f" + {size_text(state)}" * bool(state),
            item["variant"],
            f"{item['added_rss'] / _MIB:.1f}",
            "" if item["ratio"] is None else f"{item['ratio']:.3f}",
            f"{item['peak_rss'] / _MIB:.1f}",
            *(
                f"{item[key] * 1e3:.0f}" if key in item else ""
                for key in ("seconds", "load_s", "next_run_s")
            ),
        )
        for item in measured + result["runs"]
    ] + [
        (
            result["model"],
            size_text(peer["weight_bytes"]),
            name,
            "",
            "",
            f"{peer['peak_rss'] / _MIB:.1f}",
        )
        for name, peer in result.get("peers", {}).items()
    ]
