"""`vkpte compile`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from vkpte.cli.options import Data, Exact, Json, Pte, check_writable
from vkpte.output import print_json, progress, say, size_text


def compile_plans(
    file: Pte,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .plan to write, or with --embed the .pte.")
    ],
    profiles: Annotated[
        list[str] | None,
        typer.Option("--profile", help="A class of device. Repeatable. Default: every GPU's."),
    ] = None,
    methods: Annotated[
        list[str] | None, typer.Option("--method", help="Repeatable. Default: all of them.")
    ] = None,
    data: Data = None,
    exact: Exact = False,
    embed: Annotated[
        bool, typer.Option("--embed", help="Write the model with its plans, for ExecuTorch.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compile a .pte for the C player, at every size that it allows. Needs no device."""
    from runtime_shim.ahead_of_time import GPU_PROFILES, compile_model

    check_writable([output], [file, *(data or ())])
    with progress(f"Compiling {file}") as bar:
        report = compile_model(
            file,
            output,
            profiles=profiles or GPU_PROFILES,
            methods=methods or (),
            data=data or (),
            exact=exact,
            embed=embed,
            progress=bar,
        )
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    plans = ", ".join(f"{count} for {name}" for name, count in report.plans.items())
    say(f"{output}: {size_text(report.nbytes)} of plans and shaders: {plans}")
