"""Reads what Mesa's compilers say of a pipeline: its statistics, and its listing's hot loop."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    name: str
    slots: int = 1
    """How many times it is issued, with the idle slots that follow it."""
    repeats: int = 1
    labels: tuple[str, ...] = ()
    target: str = ""
    """The label that it may jump to."""


def _adreno(listing: str) -> Iterator[Instruction]:
    for line in listing.splitlines():
        if match := re.fullmatch(r"(l\d+):", line):
            yield Instruction("", 0, labels=(match[1],))
        elif match := re.match(r"((?:\(\w+\) ?)*)([a-z][\w.]*)(?:.*#(l\d+))?", line):
            repeats, idle = (
                int((re.findall(rf"{w}(\d)", match[1]) or [0])[0]) for w in ("rpt", "nop")
            )
            yield Instruction(match[2], 1 + repeats + idle, 1 + repeats, target=match[3] or "")


def _mali(listing: str) -> Iterator[Instruction]:
    """A branch counts instructions, from the one after it."""
    for at, line in enumerate(filter(None, map(str.strip, listing.splitlines()))):
        jump = re.match(r"BRANCH.*offset:(-?\d+)", line)
        target = str(at + 1 + int(jump[1])) if jump else ""
        yield Instruction(line.split()[0], labels=(str(at),), target=target)


def _amd(listing: str) -> Iterator[Instruction]:
    """Scalar instructions run beside the vector ones, and take no slot of theirs."""
    for line in listing.splitlines():
        if match := re.match(r"(BB\d+):", line):
            yield Instruction("", 0, labels=(match[1],))
        elif match := re.match(r"\s+(\w+)(?: (BB\d+))?", line):
            slots = int(not match[1].startswith("s_"))
            yield Instruction(match[1], slots, target=match[2] or "")
            if second := re.search(r":: (\w+)", line):
                yield Instruction(second[1], 0)


def _nvidia(listing: str) -> Iterator[Instruction]:
    for line in listing.splitlines():
        if match := re.match(r"block\S* \d+ (L\d+)", line):
            yield Instruction("", 0, labels=(match[1],))
        elif match := re.match(r"\s+(?:@\S+ +)?(?:[^=/]*= )?([a-z][\w.]*)(?:.* (L\d+))?", line):
            yield Instruction(match[1], target=match[2] or "" if match[1] == "bra" else "")


class Reader(NamedTuple):
    registers: str
    spills: tuple[str, ...]
    occupancy: tuple[str, int]
    """The statistic, and its value at full occupancy."""
    instructions: Callable[[str], Iterator[Instruction]]
    multiply_adds: Mapping[str, int]
    """For each thread, by a pattern for the instruction's name."""


_READERS = {
    "freedreno": Reader(
        "Registers used",
        ("STP Count", "LDP Count"),
        ("Max Waves Per Core", 16),
        _adreno,
        {r"mad\.f": 1, "dp4acc": 4, "dp2acc": 2},
    ),
    "panfrost": Reader(
        "Registers used",
        ("Spills", "Fills"),
        ("Threads", 2),
        _mali,
        {r"FMA\.f32": 1, r"FMA\.v2f16": 2, "IDP": 4},
    ),
    # This driver gives no listing.
    "asahi": Reader("GPRs", ("Spills", "Fills"), ("Threads", 1024), lambda _: iter(()), {}),
    "radeon": Reader(
        "VGPRs",
        ("Spilled VGPRs", "Spilled SGPRs"),
        ("Subgroups per SIMD", 16),
        _amd,
        {r"v_(dual_)?fma\w*_f(32|16)": 1, "v_pk_fma": 2, "v_dot4": 4, "v_wmma": 128},
    ),
    "nouveau": Reader(
        "Number of GPRs",
        ("Spills to memory", "Fills from memory"),
        ("Max warps/SM", 48),
        _nvidia,
        {"ffma": 1, "hfma2": 2, "idp4": 4, "hmma": 64, "imma": 128},
    ),
}


def hot_loop(reader: Reader, listing: str) -> dict[str, int]:
    """The shortest of the loops that have the most multiply-adds.

    A loop is everything from a label to the last branch back to it, whichever branches are taken.
    """
    code = list(reader.instructions(listing))
    starts = {label: at for at, each in enumerate(code) for label in each.labels}
    ends = {starts[i.target]: at for at, i in enumerate(code) if starts.get(i.target, at) < at}
    worth = {
        name: sum(n for pattern, n in reader.multiply_adds.items() if re.match(pattern, name))
        for name in {each.name for each in code}
    }
    loops = [
        (sum(worth[i.name] * i.repeats for i in body), -sum(i.slots for i in body))
        for body in (code[start : end + 1] for start, end in ends.items())
    ]
    multiply_adds, slots = max(loops, default=(0, 0))
    return {"instructions": -slots, "multiply_adds": multiply_adds}


def summary(driver: str, statistics: Mapping[str, float], listing: str) -> dict[str, Any]:
    reader = _READERS[driver]
    name, full = reader.occupancy
    return {
        "registers": statistics[reader.registers],
        "spills": sum(statistics[name] for name in reader.spills),
        "occupancy": statistics[name] / full,
        "hot_loop": hot_loop(reader, listing),
    }
