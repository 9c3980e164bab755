"""How fast a device computes when it loads nothing: the ceiling for matrix products."""

import numpy as np

from runtime_shim.compiler.compilation import compile_launches
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import F32
from runtime_shim.player.device import open_device
from runtime_shim.player.player import best_seconds, temporary_player
from serialization import DeviceError

_CHAINS, _UNROLL, _ROUNDS = 12, 32, 64
_RUNS = 7


def measure(wanted: str | None) -> float:
    """Floating-point operations per second."""
    device = open_device(wanted)
    threads = 1 << (20 if device.limits.gpu else 16)
    planner = Planner(DeviceProfile(device.limits), Worklist())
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
    plan = compile_launches(planner, [], [result])
    with temporary_player(device, {}) as player:
        (sums,) = player.run(player.load(plan), [])
        seconds = best_seconds(player, plan, [], runs=_RUNS)
    # Each step adds one, so the first thread's sum shows whether any was skipped.
    steps = _CHAINS * _UNROLL * _ROUNDS
    if np.asarray(sums)[0] != steps + sum(range(_CHAINS)):
        raise DeviceError(f"{device.info.name} gave a wrong sum in the arithmetic benchmark")
    return 2 * steps * threads / seconds
