"""`profile()`: the time, arithmetic and memory traffic of every call and dispatch."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runtime_shim.debugging.calls import CPU, CallTable, call_table
from runtime_shim.debugging.harness import bind, harness
from runtime_shim.debugging.samples import Cost, Sample, play_timed
from runtime_shim.delegate import Invocation, Tool
from runtime_shim.program import Program
from serialization import InputError, pte
from serialization.vk.delegate_blob import BACKEND_IDS


@dataclass
class _Work:
    seconds: float
    flops: int
    bytes: int

    def add(self, other: "_Work") -> None:
        self.seconds += other.seconds
        self.flops += other.flops
        self.bytes += other.bytes

    @property
    def gflops(self) -> float:
        """Achieved GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbps(self) -> float:
        """Achieved GB/s, with each operand counted once."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


@dataclass
class DispatchTime(_Work):
    shader: str
    continues: bool = False
    """A dispatch that serves several layers is shared out among them by the size of their results.
    This marks each share after the first."""


@dataclass
class CallTime(_Work):
    """A call with those fused into it, or a CPU operator. A view takes no time, and has none."""

    delegate: int
    """The position of its delegate's instruction, or -1 on the CPU."""
    call: int
    """Its position in the delegate's chain, or on the CPU, among the instructions."""
    operator: str
    module: str | None = None
    source: str = ""
    fused: list[str] = field(default_factory=list)
    dispatches: list[DispatchTime] = field(default_factory=list)


@dataclass
class Profile:
    method: str
    device: str
    clock: str
    """Either "gpu" for timestamps, or "host" on a queue that has none."""
    runs: int
    plan_seconds: float = 0.0
    compile_seconds: float = 0.0
    """Nothing is compiled or prepacked twice, so these need a freshly loaded program."""
    prepack_seconds: float = 0.0
    first_run_seconds: float = 0.0
    """Some drivers finish compiling here."""
    run_seconds: float = 0.0
    """The median of whole runs, by the host's clock and with the timestamps' own cost."""
    calls: list[CallTime] = field(default_factory=list)
    """In the order in which they ran, each with its median time."""

    @property
    def gpu_seconds(self) -> float:
        return sum(call.seconds for call in self.calls if call.delegate != CPU)

    @property
    def setup(self) -> dict[str, float]:
        """The seconds of each step that comes before the timed runs."""
        return {
            "plan": self.plan_seconds,
            "compile": self.compile_seconds,
            "prepack": self.prepack_seconds,
            "first run": self.first_run_seconds,
        }

    @property
    def dispatches(self) -> list[DispatchTime]:
        """Each one whole, even if layers share it."""
        whole: list[DispatchTime] = []
        for share in (share for call in self.calls for share in call.dispatches):
            if not share.continues:
                whole.append(DispatchTime(0.0, 0, 0, share.shader))
            whole[-1].add(share)
        return whole

    @property
    def shaders(self) -> list[DispatchTime]:
        """Each shader's dispatches added up, from the slowest."""
        totals: dict[str, DispatchTime] = {}
        for dispatch in self.dispatches:
            totals.setdefault(dispatch.shader, DispatchTime(0.0, 0, 0, dispatch.shader)).add(
                dispatch
            )
        return sorted(totals.values(), key=lambda total: -total.seconds)


def profile(
    program: Program,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    method: str = "forward",
    runs: int = 5,
) -> Profile:
    """Run the method once to warm up, then `runs` times. Mutable buffers change as in `run`.

    Args:
        inputs: the method's flat inputs, as a sequence or by name.
    """
    if type(runs) is not int or runs < 1:
        raise InputError(f"runs is {runs!r}; give a whole number of at least 1")
    flat = bind(program, method, inputs)
    with program.internals() as internals:
        method = internals.graph_for(method, flat, {})
        engine, table = internals.engine, call_table(internals.model, method)
    clock = "gpu" if engine and engine.device.physical.timestamp_ns else "host"
    result = Profile(method, engine.device_info.name if engine else "CPU", clock, runs)
    samples: _Samples = []

    def play(run: Invocation) -> None:
        samples.extend((runner.position, sample) for sample in play_timed(run))

    def run_once() -> tuple[float, _Samples]:
        samples.clear()
        started = time.perf_counter()
        runner.outputs(flat)
        return time.perf_counter() - started, [*samples]

    with harness(program, method, Tool(play)) as runner:
        runner.after_step = partial(_add_host_step, samples, runner.interpreter.method)
        result.first_run_seconds = run_once()[0] - sum(runner.setup.values())
        timed = [run_once() for _ in range(runs)]
    result.plan_seconds, result.compile_seconds, result.prepack_seconds = runner.setup.values()
    result.run_seconds = statistics.median(seconds for seconds, _ in timed)
    result.calls = _by_call(_medians([samples for _, samples in timed]), table)
    return result


_Samples = list[tuple[int, Sample]]


def _add_host_step(
    samples: _Samples, method: pte.PteMethod, position: int, seconds: float, _: object
) -> None:
    """A CPU operator, or a delegate of another backend under that backend's name."""
    match method.instructions[position]:
        case pte.KernelCall(operator):
            name = method.operators[operator]
        case pte.DelegateCall(delegate) if method.delegates[delegate].backend not in BACKEND_IDS:
            name = method.delegates[delegate].backend
        case _:
            return
    samples.append((CPU, Sample((position,), name, seconds, Cost(0, 0))))


def _medians(runs: list[_Samples]) -> _Samples:
    """The median times, over the runs that took the same branches as the last."""
    paths = [[(delegate, s.calls, s.shader) for delegate, s in run] for run in runs]
    alike = [run for run, path in zip(runs, paths, strict=True) if path == paths[-1]]
    return [
        (delegate, sample._replace(seconds=statistics.median(run[at][1].seconds for run in alike)))
        for at, (delegate, sample) in enumerate(runs[-1])
    ]


def _by_call(samples: _Samples, table: CallTable) -> list[CallTime]:
    known, calls = table.by_place(), list[CallTime]()
    for delegate, (indices, shader, seconds, cost, continues) in samples:
        if delegate == CPU:
            calls.append(CallTime(seconds, 0, 0, CPU, indices[0], shader))
            continue
        if not calls or (calls[-1].delegate, calls[-1].call) != (delegate, indices[0]):
            first = known[delegate, indices[0]]
            place = delegate, first.index, first.operator, first.module, first.source
            calls.append(CallTime(0.0, 0, 0, *place))
        if len(indices) > 1:  # Of a call's dispatches, the last one has what was fused into it.
            calls[-1].fused = [known[delegate, index].operator for index in indices[1:]]
        calls[-1].dispatches.append(
            DispatchTime(seconds, cost.flops, cost.bytes, shader, continues)
        )
        calls[-1].add(calls[-1].dispatches[-1])
    return calls
