"""How much error each precision explains, as a share of the reference's root mean square."""

from collections.abc import Iterable

OWN = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
OWN |= {"int8": 0.2, "int6": 0.3, "int5": 0.4, "int4": 0.5, "int3": 0.7}
"""The tolerance for one operator, from the finest precision to the coarsest."""

OUTPUTS = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 0.15}
OUTPUTS |= {"int8": 0.3, "int6": 0.5, "int5": 0.7, "int4": 0.9, "int3": 0.9}
"""The tolerance for the outputs of a whole method."""

OUTPUT_FLOOR = 1e-6
"""Errors below this never count, because an output that should be zero is only rounding noise."""

HALF_STEP = 2.0**-24
"""The distance between the smallest float16 numbers."""

GROWTH = 10
"""Where an operator's own error is unknown: how much it may amplify that of its inputs."""

CANCELLATION = 2e-6
"""How far off a sum may be however small its result, as a share of its input's peak."""


def coarsest(precisions: Iterable[str]) -> str:
    return max(precisions, key=list(OWN).index, default="fp32")
