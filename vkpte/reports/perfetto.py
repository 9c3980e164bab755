"""A profile in the Trace Event format, which Perfetto opens."""

import json
from typing import Any

from runtime_shim.debugging import CallTime, DispatchTime, Profile
from runtime_shim.debugging.calls import CPU
from serialization.io.atomic import atomic_write
from serialization.io.byte_range import StrPath

_HOST, _DEVICE = 1, 2


def write_trace(path: StrPath, profile: Profile) -> None:
    """One run with each call's median time, laid end to end after the set-up's steps."""
    tracks = {_HOST: "Host", _DEVICE: profile.device}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": f"vkpte {profile.method}"}},
        *(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for track, name in tracks.items()
        ),
    ]

    def add(name: str, kind: str, track: int, start: int, end: int, **args: Any) -> int:
        span = {"ts": start / 1000, "dur": (end - start) / 1000, "pid": 1, "tid": track}
        events.append({"ph": "X", "name": name, "cat": kind, **span, "args": args})
        return end

    now = 0  # In whole nanoseconds, so that a slice ends exactly with its last child.
    for name, seconds in profile.setup.items():
        now = add(name, "setup", _HOST, now, now + _nanoseconds(seconds))
    for call in profile.calls:
        if call.delegate == CPU:
            now = add(call.operator, "cpu", _HOST, now, now + _nanoseconds(call.seconds))
            continue
        lengths = [_nanoseconds(dispatch.seconds) for dispatch in call.dispatches]
        name = f"{call.module}: {call.operator}" if call.module else call.operator
        details = {"call": call.call, "source": call.source, "fused": " ".join(call.fused)}
        add(name, "call", _DEVICE, now, now + sum(lengths), **details, **rates(call))
        for dispatch, length in zip(call.dispatches, lengths, strict=True):
            now = add(dispatch.shader, "dispatch", _DEVICE, now, now + length, **rates(dispatch))
    with atomic_write(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def rates(work: CallTime | DispatchTime) -> dict[str, float]:
    return {"flops": work.flops, "bytes": work.bytes, "gflops": work.gflops, "gbps": work.gbps}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)
