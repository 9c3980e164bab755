"""How fast a device computes when it loads nothing: the ceiling for matrix products."""

import timeit
from contextlib import closing

import numpy as np

from runtime_shim.compiler.compilation import Trace, dispatches_of
from runtime_shim.compiler.planner import Planner, Worklist
from runtime_shim.compiler.tensor import F32
from runtime_shim.player.device import open_device
from runtime_shim.player.playback import Plan
from runtime_shim.player.resources import Resources
from serialization import DeviceError

_CHAINS, _UNROLL, _ROUNDS = 12, 32, 64
_RUNS = 7


def measure(wanted: str | None) -> float:
    """Floating-point operations per second."""
    device = open_device(wanted)
    threads = 1 << (20 if device.limits.gpu else 16)
    planner = Planner(device.limits, device.limits.max_binding_bytes, {}, Worklist())
    result = planner.empty([threads], F32)
    planner.launch(
        "multiply_add",
        threads,
        [],
        {"result": result},
        count=threads,
        rounds=_ROUNDS,
        factor=1.0,
        shift=1.0,
        CHAINS=_CHAINS,
        UNROLL=_UNROLL,
    )
    with (
        device.exclusive(),
        closing(Resources(device, None)) as resources,
        closing(Plan(Trace([], [result], dispatches_of(planner), {}), resources)) as plan,
    ):
        (sums,) = plan.run([], str)
        times = timeit.repeat(plan.replay, repeat=_RUNS, number=1)
    # Each step adds one, so the first thread's sum shows whether any was skipped.
    steps = _CHAINS * _UNROLL * _ROUNDS
    if np.asarray(sums)[0] != steps + sum(range(_CHAINS)):
        raise DeviceError(f"{device.info.name} gave a wrong sum in the arithmetic benchmark")
    return 2 * steps * threads / min(times)
