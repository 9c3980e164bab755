"""The doctor's whole visit, and its report as text and as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_shim.player.device import Device, open_device
from runtime_shim.player.device.instance import instance, validation_messages
from runtime_shim.player.device.saved_choices import (
    Avoidance,
    avoidance_path,
    read_avoidance,
    write_avoidance,
)
from serialization import DeviceError, FileError, InputError, UnsupportedError
from vkpte.doctor import speed
from vkpte.doctor.checks import CHECKS, FAMILIES
from vkpte.doctor.runner import Finding, Runner
from vkpte.output import print_table, say, size_text

_SHOWN_MESSAGES = 5


@dataclass
class Diagnosis:
    device: Device
    findings: list[Finding]
    avoidance: Avoidance
    """What later loads avoid."""
    speeds: speed.Speeds | None
    notes: list[str]
    validation: list[str]
    seconds: float

    @property
    def wrong(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]

    @property
    def healthy(self) -> bool:
        return not self.wrong and not self.validation

    def as_json(self) -> dict[str, Any]:
        limits = dataclasses.asdict(self.device.limits).items()
        speeds = None
        if self.speeds:
            speeds = dataclasses.asdict(self.speeds)
            for row, rate in zip(speeds["rates"], self.speeds.rates, strict=True):
                row["limit"], row["limit_share"] = self.speeds.nearest_limit(rate)
        return {
            "healthy": self.healthy,
            "host": _host(),
            "device": dataclasses.asdict(self.device.info),
            "limits": {name: sorted(v) if isinstance(v, frozenset) else v for name, v in limits},
            "checks": [dataclasses.asdict(finding) for finding in self.findings],
            "avoided": self.avoidance.as_lists(),
            "speed": speeds,
            "validation": self.validation,
            "notes": self.notes,
            "seconds": self.seconds,
        }


def diagnose(
    wanted: str | None, only: Sequence[str], timed: bool, progress: Callable[[int, int], None]
) -> Diagnosis:
    """Check the families in `only`, or all, and record what later loads must avoid."""
    if unknown := sorted(set(only) - set(FAMILIES)):
        raise InputError(f"no family is named {unknown[0]!r}; they are {', '.join(FAMILIES)}")
    families, started, notes = only or FAMILIES, time.perf_counter(), []
    runner = Runner(wanted)
    runner.run([task for task in CHECKS if task.family in families], progress)
    device, avoidance = open_device(wanted, avoiding=False), runner.avoidance
    if set(families) != set(FAMILIES) or device.limits != device.physical.limits:
        # Only a whole run can clear a kernel's name.
        with contextlib.suppress(FileError):
            avoidance |= read_avoidance(device.physical)
    try:
        write_avoidance(device.physical, avoidance)
    except FileError as error:
        notes.append(f"Later loads cannot be told what to avoid; set VKPTE_CACHE. {error}")
        avoidance = Avoidance()
    speeds = None
    try:
        speeds = speed.measure(wanted, families, progress) if timed else None
    except (DeviceError, FileError, InputError, UnsupportedError) as error:
        notes.append(f"The speed could not be measured: {error}")
    messages, seconds = list(dict.fromkeys(validation_messages)), time.perf_counter() - started
    return Diagnosis(device, runner.findings, avoidance, speeds, notes, messages, seconds)


def _host() -> dict[str, str]:
    try:
        version = importlib.metadata.version("vkpte")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    layer = instance().validation_version
    return {
        "vkpte": version,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "forced": os.environ.get("VKPTE_FORCE", ""),
        "validation_layer": f"{layer >> 22}.{layer >> 12 & 0x3FF}.{layer & 0xFFF}" if layer else "",
    }


def print_report(diagnosis: Diagnosis) -> None:
    _print_device(diagnosis.device)
    _print_answers(diagnosis.findings)
    if diagnosis.speeds:
        _print_speeds(diagnosis.speeds)
    say()
    for finding in diagnosis.wrong:
        kernels = ", ".join(finding.shaders) + "".join(f" as {v}" for v in finding.variants)
        say(f"WRONG: {finding.family}: {finding.check} ({kernels}): {finding.fault}")
        say(
            f"  It is right without {finding.remedy}." if finding.remedy else "  Nothing avoids it."
        )
    for message in diagnosis.validation[:_SHOWN_MESSAGES]:
        say(f"VALIDATION: {message}")
    for line in diagnosis.notes:
        say(line)
    if diagnosis.avoidance:
        say(f"Later loads avoid {diagnosis.avoidance}.")
        path = avoidance_path(diagnosis.device.physical)
        say(f"To undo that, run `vkpte doctor --forget`, or delete {path}")
    count, wrong = len(diagnosis.findings), len(diagnosis.wrong)
    verdict = f"{wrong} of {count} answers are wrong" if wrong else f"All {count} answers are right"
    if diagnosis.validation:
        verdict += f", and the validation layer gave {len(diagnosis.validation)} messages"
    say(f"{verdict} ({diagnosis.seconds:.0f} s).")


def _print_device(device: Device) -> None:
    host, info, limits = _host(), device.info, device.limits
    say(f"vkpte {host['vkpte']}, Python {host['python']}, {host['platform']}")
    say(f"Device: {info.name} ({info.kind}), {size_text(info.memory_bytes)}")
    say(f"Driver: {info.driver}, Vulkan {info.api_version}")
    features = ", ".join(sorted(limits.features)) or "none"
    say(f"Features: {features}; subgroups of {limits.subgroup_size}")
    if host["forced"]:
        say(f"VKPTE_FORCE: {host['forced']}")
    if host["validation_layer"]:
        say(f"Validation layer: {host['validation_layer']}")


def _print_answers(findings: Sequence[Finding]) -> None:
    lines = []
    for family in dict.fromkeys(finding.family for finding in findings):
        own = [finding for finding in findings if finding.family == family]
        wrong = sum(bool(finding.fault) for finding in own)
        shaders = sorted({shader for finding in own for shader in finding.shaders})
        lines.append((family, len(own) - wrong, wrong, " ".join(shaders)))
    print_table(["Family", ">Right", ">Wrong", "Shaders"], lines, "Answers")
    if variants := sorted({name for finding in findings for name in finding.variants}):
        say(f"Variants: {' '.join(variants)}")


def _print_speeds(speeds: speed.Speeds) -> None:
    lines = []
    for rate in speeds.rates:
        limit, share = speeds.nearest_limit(rate)
        flops = f"{rate.flops_per_second / 1e9:.1f}" if rate.flops_per_second else ""
        figures = f"{rate.seconds * 1e3:.3f}", flops, f"{rate.bytes_per_second / 1e9:.1f}"
        lines.append((rate.family, rate.work, *figures, f"{share:.0%} of {limit}"))
    title = (
        f"Speed, where arithmetic allows {speeds.flops_per_second / 1e9:.0f} GFLOP/s "
        f"and bandwidth {speeds.bytes_per_second / 1e9:.1f} GB/s"
    )
    print_table(["Family", "Work", ">ms", ">GFLOP/s", ">GB/s", ">Share"], lines, title)
