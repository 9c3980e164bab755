"""Fewer pipelines for one plan, since a driver may keep megabytes for each."""

import dataclasses
from collections.abc import Sequence

from runtime_shim.device.pipelines import Kernel
from runtime_shim.planning.planner import Dispatch
from runtime_shim.shaders import manifest


def share_pipelines(dispatches: Sequence[Dispatch]) -> list[Dispatch]:
    """A product that only clamps borrows the pipeline of one that differs in its activation."""
    lenders: dict[Kernel, Kernel] = {}
    for kernel in dict.fromkeys(dispatch.kernel for dispatch in dispatches):
        spec = manifest()[kernel.shader]
        if "ACTIVATION" in spec.constants:
            clamp = {spec.constants["ACTIVATION"]: spec.cases["ACTIVATION_CLAMP"]}
            constants = tuple((dict(kernel.constants) | clamp).items())
            if constants != kernel.constants:
                lenders.setdefault(dataclasses.replace(kernel, constants=constants), kernel)
    return [
        dataclasses.replace(d, kernel=lenders[d.kernel]) if d.kernel in lenders else d
        for d in dispatches
    ]
