"""`vkpte devices` and `vkpte doctor`."""

import dataclasses
from typing import Annotated

import typer

from vkpte.cli.options import Device, Json
from vkpte.output import print_json, print_table, progress, say, size_text


def devices(as_json: Json = False) -> None:
    """List the usable Vulkan devices, best first."""
    from runtime_shim.player.device import list_devices

    found = list_devices()
    if as_json:
        print_json([dataclasses.asdict(device) for device in found])
        return
    print_table(
        [">Index", "Name", "Kind", "Profile", "Driver", "Vulkan", ">Memory", ">Largest binding"],
        [
            (
                device.index,
                device.name,
                device.kind,
                device.profile,
                device.driver,
                device.api_version,
                size_text(device.memory_bytes),
                size_text(device.max_binding_bytes),
            )
            for device in found
        ],
    )


def doctor(
    device: Device = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="FAMILY", help="Only this family of kernels. Repeatable."),
    ] = None,
    speed: Annotated[bool, typer.Option(help="Also measure each family's speed.")] = True,
    forget: Annotated[
        bool, typer.Option("--forget", help="Check nothing, and stop avoiding any kernel.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check this device's kernels against known answers, and measure them.

    It exits with 1 on a wrong answer, and later loads avoid the kernel that gave it.
    """
    from runtime_shim.player.device.physical import choose
    from runtime_shim.player.device.saved_choices import Avoidance, write_avoidance
    from vkpte.doctor.report import diagnose, print_report

    if forget:
        adapter = choose(device)
        write_avoidance(adapter, Avoidance())
        if as_json:
            print_json({"avoided": Avoidance().as_lists()})
        else:
            say(f"No kernel is avoided on {adapter.info.name}")
        return
    with progress("Checking kernels") as advance:
        diagnosis = diagnose(device, only or (), speed, advance)
    if as_json:
        print_json(diagnosis.as_json())
    else:
        print_report(diagnosis)
    if not diagnosis.healthy:
        raise typer.Exit(1)
