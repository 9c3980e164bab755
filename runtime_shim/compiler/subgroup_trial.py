"""A tiny plan that shows whether a driver's subgroups are what it reports."""

import numpy as np

from runtime_shim.compiler.compilation import compile_launches
from runtime_shim.compiler.kernels.elementwise import copy_into
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import I32, constant
from runtime_shim.limits import Limits
from serialization.plan import Plan

_THREADS = 128


def trial_plan(limits: Limits) -> Plan:
    """It has no input. Its output starts as -1, so that a thread that never ran shows."""
    planner = Planner(DeviceProfile(limits), Worklist())
    found, size = planner.empty((_THREADS, 4), I32), limits.subgroup_size
    copy_into(planner, found, constant(-1, I32, found.shape))
    planner.launch("subgroup_trial", _THREADS, [], {"result": found}, workgroup=_THREADS, size=size)
    return compile_launches(planner, [], [found])


def expected_results(size: int) -> np.ndarray:
    """For threads that are numbered without gaps, and exchange values in subgroups of `size`."""
    thread = np.arange(_THREADS)
    sums = thread.reshape(-1, size).sum(1).repeat(size)
    return np.stack([thread * 0 + size, sums, thread | 3, thread ^ 2], 1).astype("<i4")
