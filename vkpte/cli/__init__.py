"""Gathers the commands, and turns errors into one line and an exit status.

Each command, or family of commands, has a module here. Heavy imports wait until one runs.
"""

import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import runtime_shim.shadowing  # noqa: F401 - must run before anything imports `serialization`.
from serialization import VkpteError
from vkpte.cli import (
    bench,
    compare,
    compile,
    devices,
    export,
    generate,
    inspect,
    operators,
    profile,
    run,
    verify,
    weights,
)
from vkpte.output import checked_stdout, printable

_EXTRAS = {
    "executorch": "export",
    "psutil": "bench",
    "torch": "export",
    "transformers": "export",
    "matplotlib": "bench",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(devices.devices)
app.command()(devices.doctor)
app.command()(export.export)
app.command("compile")(compile.compile_plans)
app.command()(run.run)
app.command()(generate.generate)
app.command()(inspect.inspect)
app.command()(compare.compare)
app.command()(profile.profile)
app.command()(profile.tune)
app.command()(operators.compile_shader)
app.command()(verify.verify)
app.add_typer(weights.app, name="weights")
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vkpte {importlib.metadata.version('vkpte')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    registrations: Annotated[
        list[Path] | None,
        typer.Option("--operators", help="First run this Python file, which registers your own."),
    ] = None,
) -> None:
    """Export PyTorch models to ExecuTorch .pte files, and run them on Vulkan without torch."""
    for path in registrations or ():
        operators.run_registrations(path)


def run_app(args: Sequence[str] | None = None) -> None:
    try:
        with checked_stdout():
            app(args, prog_name="vkpte")
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        sys.exit(1)
    except VkpteError as error:
        message = str(error)
    except MemoryError:
        message = "the host is out of memory"
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        message = f"this command needs {package}; install vkpte's [{_EXTRAS[package]}] extra"
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(1)
