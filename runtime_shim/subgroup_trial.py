"""Tries a driver's subgroups before any model relies on them.

Some drivers report one size of subgroup and run another, and kernels then go wrong without a word.
"""

import contextlib

import numpy as np

from runtime_shim.compiler.subgroup_trial import expected_results, trial_plan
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
    with temporary_player(device, {}) as player:
        (results,) = player.run(player.load(trial_plan(device.limits)), [])
    return np.array_equal(results, expected_results(device.limits.subgroup_size))
