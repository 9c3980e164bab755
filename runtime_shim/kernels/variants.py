"""The kernels that can make a matrix product, and the choice between them."""

import math
from dataclasses import dataclass

from runtime_shim.device.features import COOPERATIVE, FLOAT16, LANES, SUBGROUPS
from runtime_shim.device.limits import Limits
from serialization.errors import DeviceError, InputError


@dataclass(frozen=True)
class Variant:
    name: str
    shader: str
    tile: int
    """How many rows one unit of work makes."""
    step: int
    """The most values of k in one unrolled step."""
    threads: int
    """How many threads share one unit."""
    panels: int = 1
    """How many panels of 16 columns one unit makes."""
    workgroup: int = 64
    team: int = 1
    feature: str | None = None
    halves: bool = False
    """Whether it rounds its operands to float16, so suits only products of float16."""

    @property
    def staged(self) -> bool:
        return self.panels > 1

    def constants(self, limits: Limits, aligned: bool) -> dict[str, int]:
        if self.feature == COOPERATIVE:
            squares = self.tile * self.panels * 16 // limits.matrix_side**2
            return {"SIDE": limits.matrix_side, "SQUARES": squares * limits.subgroup_size // 64}
        return (
            {} if self.staged or self.feature == LANES else {"ALIGNED": aligned, "TEAM": self.team}
        )


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("registers", "gemm", 8, 8, 4),
        Variant("registers-4", "gemm", 4, 8, 4),
        Variant("row", "gemm", 1, 16, 4),
        Variant("row-team", "gemm", 1, 8, 64, team=16),
        Variant("row-subgroups", "gemm_subgroups", 1, 8, 64, team=16, feature=SUBGROUPS),
        Variant("shared", "gemm_shared", 32, 16, 64, panels=4),
        Variant("half", "gemm_half", 32, 16, 64, panels=4, feature=FLOAT16, halves=True),
        Variant("cooperative", "gemm_cooperative", 32, 16, 64, 4, feature=COOPERATIVE, halves=True),
        Variant("lanes", "gemm_lanes", 6, 16, 8, workgroup=8, feature=LANES),
        Variant("lanes-4", "gemm_lanes", 4, 32, 8, workgroup=8, feature=LANES),
        Variant("lanes-row", "gemm_lanes", 1, 32, 8, workgroup=8, feature=LANES),
    )
}
BASELINE = VARIANTS["registers"]


@dataclass(frozen=True)
class Problem:
    """What decides which variant is fastest."""

    batch: int
    rows: int
    columns: int
    depth: int
    weights: str
    halves: bool
    """Whether the operands and the result are all float16."""
    depthwise: bool

    def __str__(self) -> str:
        kind = " depthwise" * self.depthwise + " half" * self.halves
        return f"{self.batch}x{self.rows}x{self.columns}x{self.depth} {self.weights}{kind}"

    @property
    def work(self) -> int:
        return 2 * math.prod((self.batch, self.rows, self.columns, self.depth))

    def candidates(self, limits: Limits) -> list[Variant]:
        return [variant for variant in VARIANTS.values() if self._allows(variant, limits)]

    def _allows(self, variant: Variant, limits: Limits) -> bool:
        return (
            (variant.feature is None or variant.feature in limits.features)
            and variant.name not in limits.avoided
            and (self.halves or not variant.halves)
            and not (self.depthwise and variant.staged)
        )

    def choose(self, limits: Limits, tuned: str | None = None) -> Variant:
        """The forced variant, the tuned one, or the first that suits this class of device."""
        if limits.variant and limits.variant not in VARIANTS:
            raise InputError(f"VKPTE_FORCE names no variant; they are {', '.join(VARIANTS)}")
        if not limits.gpu:
            order = ["lanes-row", "row"] if self.rows == 1 else ["lanes", "registers"]
        elif self.rows == 1:
            order = ["row-subgroups", "row-team"]
        elif self.rows < 16:
            order = ["registers-4"]
        else:  # "half" rounds each product, so only tuning, which checks the answer, picks it.
            order = ["cooperative", "shared", "registers"]
        named = (VARIANTS[name] for name in (limits.variant, tuned, *order) if name in VARIANTS)
        for variant in (*named, *VARIANTS.values()):
            if self._allows(variant, limits):
                return variant
        raise DeviceError("`vkpte doctor` found every matrix-product kernel wrong on this device")


def team_shader(name: str, limits: Limits, team: int) -> str:
    """The name of this device's form of a shader that includes team.glsl."""
    return f"{name}_subgroups" if team > 1 and SUBGROUPS in limits.features else name
