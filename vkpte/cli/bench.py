"""`vkpte bench`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from serialization import InputError, UnsupportedError, VkpteError
from serialization.io.atomic import check_target
from vkpte.bench import runners, tables
from vkpte.cli.options import Data, Device, Inputs, Json, Method, size_option
from vkpte.output import note, print_json, progress, say

app = typer.Typer(no_args_is_help=True, help="Measure speed and memory.")

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        "-m",
        help="mlp, mlp-LAYERSxWIDTH, resnet-50, minilm, vit, distilgpt2, smollm2, "
        "NAME-chat, llama-1b, llama-3b or llama-LAYERSxWIDTH (memory only), "
        "or a Hugging Face name or folder. Repeatable.",
    ),
]
CPlayer = Annotated[bool, typer.Option(help="Also build and measure the C player.")]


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
    llama_cpp: Annotated[
        bool, typer.Option(help="Also time llama.cpp's Vulkan backend, on Llama models.")
    ] = True,
    c_player: CPlayer = True,
) -> None:
    """Time models on Vulkan beside eager PyTorch and other runtimes, and check their answers."""
    from vkpte.bench import language
    from vkpte.bench import speed as harness
    from vkpte.bench.machine import describe_machine
    from vkpte.doctor import speed as roofline

    machine = describe_machine(device)
    if not (models or language_models):
        models, language_models = list(harness.MODELS), ["smollm2"]
    stock = os.environ.get(runners.STOCK_LIBRARY)
    wanted = {"ncnn": models and ncnn, "llama_cpp": language_models and llama_cpp, "stock": stock}
    peers = _installed([name for name in wanted if wanted[name]])
    with progress("Measuring the device's limits") as advance:
        ceilings = roofline.measure(device, (), advance)
    worker = _c_worker() if c_player else None
    setting, rows = harness.Setting(runs, device, ceilings, peers, stock_files, worker), []
    for name in models or ():
        with progress(f"Timing {name}") as advance:
            rows += harness.measure(name, setting, advance)
    generation = []
    for name in language_models or ():
        with progress(f"Timing generation with {name}") as advance:
            generation.append(language.measure(name, setting, advance))
    if as_json:
        limits = {key: getattr(ceilings, key) for key in ("flops_per_second", "bytes_per_second")}
        measured = {"ceilings": limits, "results": rows}
        print_json({"machine": machine, "runs": runs, **measured, "generation": generation})
        return
    tables.say_machine(machine)
    if rows:
        tables.print_speed(rows)
    for result in generation:
        tables.print_generation(result)
    kernels = {
        row["model"] + row["runtime"].removeprefix("vkpte"): row["kernels"]
        for row in tables.with_gpu_kernels(rows)
        if row["kernels"]
    }
    for result in generation:
        kernels |= {f"{result['model']} {step}": hot for step, hot in result["kernels"].items()}
    tables.print_kernels(kernels)
    flops, rate = ceilings.flops_per_second / 1e9, ceilings.bytes_per_second / 1e9
    say(f"Limits, as `vkpte doctor` measures them: {flops:.1f} GFLOP/s and {rate:.1f} GB/s.")
    say(f"{runs} interleaved runs each. Error: the largest gap to eager, over its largest output.")


def _c_worker() -> Path | None:
    """The program that runs the C player. If it cannot be built here, a note says why."""
    from vkpte.bench import c_player

    try:
        with progress(f"Building the {c_player.NAME}"):
            return c_player.build()
    except UnsupportedError as error:
        note(f"the {c_player.NAME} is left out; {error}")
        return None


def _installed(names: list[str]) -> dict[str, Any]:
    """The modules of those peers that can run here. A note explains each that cannot."""
    if names and not runners.has_peers():
        note(runners.NO_PEERS)
        return {}
    peers = {name: runners.peer(name) for name in names}
    for reason in filter(None, (module.missing() for module in peers.values())):
        note(reason)
    return {name: module for name, module in peers.items() if not module.missing()}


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
    c_player: CPlayer = True,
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
        check_target(plot)
    machine = describe_machine(device)
    if not (file or runners.has_peers()) and any(
        name.endswith("-chat") for name in models or harness.MODELS
    ):
        note(runners.NO_PEERS)
    results = []
    with harness.Bench(device, memory_budget, _c_worker() if c_player else None) as bench:
        if file:
            with progress(f"Measuring {file.name}"):
                results.append(bench.measure_file(file, data or [], inputs or [], method))
        for name in [] if file else models or harness.MODELS:
            with progress(f"Measuring {name}"):
                results.append(bench.measure_model(name))
        trivial = bench.trivial
    if plot:
        plot_timelines(plot, results, machine["device"])
    if as_json:
        print_json({"machine": machine, "trivial": trivial, "results": results})
    else:
        tables.say_machine(machine)
        tables.print_memory(results, trivial)
    for result in results:
        for failure in result["failures"]:
            raise VkpteError(f"{result['model']}: {failure}")
