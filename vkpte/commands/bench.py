"""`vkpte bench`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from serialization import FileError, InputError, VkpteError
from vkpte.commands.options import Data, Device, Inputs, Json, Method, size_option
from vkpte.output import note, print_json, print_table, progress, say, size_text

app = typer.Typer(no_args_is_help=True, help="Measure speed and memory.")

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        "-m",
        help="mlp, mlp-LAYERSxWIDTH, resnet-50, minilm, vit, distilgpt2, smollm2, "
        "llama-1b, llama-3b or llama-LAYERSxWIDTH (memory only), "
        "or a Hugging Face name or folder. Repeatable.",
    ),
]
_MIB = 2**20


@app.command()
def speed(
    models: Models = None,
    language_models: Annotated[
        list[str] | None,
        typer.Option(
            "--language-model",
            "-l",
            help="Time generation: smollm2, distilgpt2, or a name or folder. Repeatable.",
        ),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each runtime.")] = 7,
    ncnn: Annotated[bool, typer.Option(help="Also time ncnn, on ResNet-50 and MLPs.")] = True,
    stock_files: Annotated[
        Path | None,
        typer.Option(help="A folder of MODEL.pte from ExecuTorch's exporter, for its runtime."),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time models on Vulkan beside eager PyTorch and other runtimes, and check their answers."""
    from vkpte.bench import language, ncnn_conversion
    from vkpte.bench import speed as harness
    from vkpte.bench.hot_kernels import Ceilings
    from vkpte.bench.machine import describe_machine

    machine = describe_machine(device)
    if not (models or language_models):
        models, language_models = list(harness.MODELS), ["smollm2"]
    if models and ncnn and not ncnn_conversion.is_installed():
        note("ncnn is left out; to include it, run `pip install --no-deps ncnn pnnx`")
        ncnn = False
    with progress("Measuring the device's limits"):
        ceilings = Ceilings.measure(device)
    setting, rows = harness.Setting(runs, device, ceilings, ncnn, stock_files), []
    for name in models or ():
        with progress(f"Timing {name}") as advance:
            rows += harness.measure(name, setting, advance)
    generation = []
    for name in language_models or ():
        with progress(f"Timing generation with {name}") as advance:
            generation.append(language.measure(name, setting, advance))
    if as_json:
        measured = {"ceilings": dataclasses.asdict(ceilings), "results": rows}
        print_json({"machine": machine, "runs": runs, **measured, "generation": generation})
        return
    _say_machine(machine)
    if rows:
        _print_speed(rows)
    for result in generation:
        _print_generation(result)
    kernels = {row["model"]: row["kernels"] for row in rows if row["kernels"]}
    for result in generation:
        kernels |= {f"{result['model']} {step}": hot for step, hot in result["kernels"].items()}
    _print_kernels(kernels)
    rates = (f"{rate / 1e9:.1f} GB/s by {how}" for how, rate in ceilings.bytes_per_second.items())
    say(
        f"Limits: {ceilings.flops_per_second / 1e9:.1f} GFLOP/s; the best of {' and '.join(rates)}."
    )
    say(f"{runs} interleaved runs each. Error: the largest gap to eager, over its largest output.")


def _print_kernels(kernels: dict[str, list[dict[str, Any]]]) -> None:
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


def _print_generation(result: dict[str, Any]) -> None:
    forms = {
        "prefill_tokens_per_second": ".1f",
        "decode_tokens_per_second": ".1f",
        "bandwidth_share": ".0%",
        "python_share": ".1%",
        "error": ".1e",
    }
    print_table(
        ["Runtime", "Weights", ">Size", ">Prefill", ">Decode", ">Bandwidth", ">Python", ">Error"],
        [
            (
                row["runtime"] + " (past the tolerance)" * (not row.get("right", True)),
                row["weights"],
                size_text(row["weight_bytes"]),
                *(format(row[key], form) if key in row else "" for key, form in forms.items()),
            )
            for row in result["results"]
        ],
        f"{result['model']}: tokens per second, for a prompt of {result['prompt_tokens']} tokens "
        f"and {result['steps']} steps",
    )
    say("Bandwidth: decode's weight bytes per second, as a share of the limit below.")


def _print_speed(rows: list[dict[str, Any]]) -> None:
    print_table(
        [
            *("Model", "Runtime", ">Median ms", ">Min", ">Max", ">vkpte / this"),
            *(">First answer ms", ">Error", "Note"),
        ],
        [
            (
                row["model"],
                row["runtime"],
                *(f"{row[key] * 1e3:.1f}" for key in ("median_s", "min_s", "max_s")),
                f"{row['vkpte_ratio']:.2f}",
                f"{row['first_answer_s'] * 1e3:.0f}" if row["first_answer_s"] else "",
                f"{row['error']:.1e}",
                "past the tolerance; " * (not row["right"]) + row["note"],
            )
            for row in rows
        ],
    )


@app.command()
def memory(
    file: Annotated[Path | None, typer.Argument(help="A .pte. Default: built-in models.")] = None,
    models: Models = None,
    inputs: Inputs = None,
    method: Method = "forward",
    data: Data = None,
    memory_budget: Annotated[
        int | None,
        size_option(
            "Also run under this budget. Default: 64MiB for large MLPs, 512MiB for Llamas."
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Write a timeline to this .png or .svg.")
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Measure peak memory at export and at load, each in a fresh process. Linux only."""
    from vkpte.bench import memory as harness
    from vkpte.bench.machine import describe_machine

    if file and models:
        raise InputError("give a .pte file or --model, but not both")
    if not file and (inputs or data or method != "forward"):
        raise InputError("--inputs, --data and --method need a .pte file")
    if plot:
        from vkpte.bench.plot import plot_timelines

        if plot.suffix not in (".png", ".svg"):
            raise InputError(f"{plot}: the plot's name must end in .png or .svg")
        if not plot.parent.is_dir():
            raise FileError(f"{plot}: cannot write: the folder {plot.parent} does not exist")
    machine = describe_machine(device)
    results = []
    with harness.Bench(device, memory_budget) as bench:
        if file:
            with progress(f"Measuring {file.name}"):
                results.append(bench.measure_file(file, data or [], inputs or [], method))
        for name in [] if file else models or harness.MODELS:
            with progress(f"Measuring {name}"):
                results.append(bench.measure_model(name))
        trivial = bench.trivial
    if plot:
        plot_timelines(plot, results, trivial["peak_rss"], machine["device"])
    if as_json:
        print_json({"machine": machine, "trivial": trivial, "results": results})
    else:
        _say_machine(machine)
        _print_memory(results, trivial["peak_rss"])
    for result in results:
        for failure in result["failures"]:
            raise VkpteError(f"{result['model']}: {failure}")


def _say_machine(machine: dict[str, Any]) -> None:
    say(f"{machine['device']}, {machine['driver']}, {machine['cpu_cores']} CPU cores")


def _print_memory(results: list[dict[str, Any]], trivial_peak: int) -> None:
    for result in results:
        runs = result["runs"]
        if runs:
            print_table(
                ["Stage", *(f">{run['variant']}" for run in runs)],
                [
                    (stages[0]["name"], *map(_stage_text, stages))
                    for stages in zip(*(run["stages"] for run in runs), strict=True)
                ],
                f"{result['model']}: RSS / device memory, in MiB",
            )
    print_table(
        [
            *("Model", ">Weights", "Measured", ">Peak MiB", ">x weights"),
            *(">export() ms", ">load() ms", ">Next run ms"),
        ],
        [row for result in results for row in _summary_rows(result)],
        f"Peak RSS. Export: above the built model. Runs: above a trivial model's "
        f"{size_text(trivial_peak)}, with a warm shader cache. State counts as weights.",
    )


def _stage_text(stage: dict[str, Any]) -> str:
    return f"{stage['rss'] / _MIB:.1f} / {stage['device_bytes'] / _MIB:.1f}"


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
            *(
                f"{item[key] * 1e3:.0f}" if key in item else ""
                for key in ("seconds", "load_s", "next_run_s")
            ),
        )
        for item in measured + result["runs"]
    ]
