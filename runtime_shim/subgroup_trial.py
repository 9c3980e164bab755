"""Tries a driver's subgroups before any model relies on them.

Some drivers report one size of subgroup and run another, and kernels then go wrong without a word.
"""

import contextlib

import numpy as np

from runtime_shim.compiler.compilation import compile_launches
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import I32
from runtime_shim.limits import COOPERATIVE, LANES, SUBGROUPS
from runtime_shim.player.device import Device, open_device
from runtime_shim.player.device.saved_choices import (
    Avoidance,
    read_avoidance,
    trial_path,
    write_avoidance,
)
from runtime_shim.player.player import temporary_player
from serialization.errors import FileError

_THREADS = 128
_WITHOUT_SUBGROUPS = Avoidance(features=frozenset({SUBGROUPS, COOPERATIVE, LANES}))


def open_trusted_device(wanted: int | str | None) -> Device:
    """Open a device, without its subgroups if they fail the trial.

    The verdict is saved for the driver. If it cannot be, each load repeats the trial.
    """
    device = open_device(wanted)
    limits, tried = device.limits, trial_path(device.physical)
    if SUBGROUPS not in limits.features or not limits.gpu or tried.exists():
        return device
    are_right = subgroups_are_right(device)
    with contextlib.suppress(OSError, FileError):
        if are_right:
            tried.parent.mkdir(parents=True, exist_ok=True)
            tried.touch()
        else:
            write_avoidance(device.physical, read_avoidance(device.physical) | _WITHOUT_SUBGROUPS)
    return device if are_right else open_device(wanted, also_avoiding=_WITHOUT_SUBGROUPS)


def subgroups_are_right(device: Device) -> bool:
    """Whether threads are numbered without gaps, and exchange values as the reported size says."""
    planner, size = Planner(DeviceProfile(device.limits), Worklist()), device.limits.subgroup_size
    found = planner.empty((_THREADS, 4), I32)
    operands = {"result": found}
    planner.launch("subgroup_trial", _THREADS, [], operands, workgroup=_THREADS, size=size)
    with temporary_player(device, {}) as player:
        plan = compile_launches(planner, [found], [found])
        (results,) = player.run(player.load(plan), [np.full(found.shape, -1, np.int32)])
    thread = np.arange(_THREADS)
    sums = thread.reshape(-1, size).sum(1).repeat(size)
    return np.array_equal(results, np.stack([thread * 0 + size, sums, thread | 3, thread ^ 2], 1))
