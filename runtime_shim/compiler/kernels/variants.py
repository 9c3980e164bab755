"""The kernels that can make a matrix product, and the choice between them."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from runtime_shim.compiler.launch import WORKGROUP
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.limits import COOPERATIVE, DOT, FLOAT16, LANES, SUBGROUPS, Limits
from runtime_shim.profiles import KernelProfile
from serialization.errors import DeviceError, InputError
from serialization.plan.packing import PANEL
from serialization.rounding import round_up

_BLOCK_DEPTH, _TEAM_DEPTH = 512, 4096  # The shortest part of a sum that is worth a second dispatch.
_FLOPS_PER_BYTE = 16  # What a middling GPU computes in the time that it moves a byte.
_QUAD = 4
ROUNDED_GROUP = 32
"""How many values of a row share a scale, once they are rounded to int8; see rounded.glsl."""


@dataclass(frozen=True)
class Variant:
    """A kernel whose threads each hold a tile of sums in registers."""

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
    feature: str | None = None
    rounds_to: str = ""
    """The type, "f16" or "i8", to which it rounds its input."""
    split_k: int = 1
    """How many workgroups share each sum."""

    @property
    def workgroup(self) -> int:
        return WORKGROUP if self.threads == _QUAD else self.threads

    @property
    def sums(self) -> int:
        """How many sums a thread holds."""
        return self.tile * self.panels * PANEL // self.threads

    @property
    def speedup(self) -> int:
        """How many times as fast as ordinary arithmetic it is sure to be."""
        return 8 if self.feature == COOPERATIVE else 1

    @property
    def rounding_error(self) -> float:
        """How far its rounding may move a result, as a share of the largest."""
        return {"": 0, "f16": 4e-3, "i8": 1e-2}[self.rounds_to]

    def longest_step(self, per_word: int) -> int:
        return self.step

    def fitted(self, problem: "Problem", limits: Limits) -> "Variant":
        if not limits.gpu or problem.depthwise:
            return self
        return replace(self, split_k=self._split_k(problem, limits, _BLOCK_DEPTH))

    def constants(
        self, limits: Limits, aligned: bool, step: int, per_word: int, bits: int
    ) -> dict[str, int]:
        if self.feature == DOT:
            return {"MIXED": limits.profile.dot == "mixed"}
        return {} if self.feature == LANES else {"ALIGNED": aligned}

    def units(self, problem: "Problem") -> int:
        blocks = -(-problem.columns // (self.panels * PANEL))
        return problem.batch * -(-problem.rows // self.tile) * blocks

    def _split_k(self, problem: "Problem", limits: Limits, least_depth: int) -> int:
        """As many parts as it takes to fill the device."""
        workgroups = -(-self.units(problem) * self.threads // self.workgroup)
        most = sym_min(limits.profile.workgroups // workgroups, problem.depth // least_depth)
        return int(sym_max(most, 1))


class Gemv(Variant):
    """For one row or a few. Quads of threads share each sum; see gemm_team.glsl."""

    @property
    def sums(self) -> int:
        """A step has partial sums of its own, which its scales then multiply."""
        return 2 * self.tile * _QUAD

    def longest_step(self, per_word: int) -> int:
        return min(self.step, 16 * per_word)

    def fitted(self, problem: "Problem", limits: Limits) -> "Variant":
        """Each quad gets a few steps, unless there are threads enough. No lane is left idle."""
        wanted = sym_min(problem.depth // 32, 2 * limits.profile.threads // self.units(problem))
        wanted = sym_max(wanted, max(limits.subgroup_size, 2 * _QUAD))
        threads = int(sym_min(1 << wanted.bit_length() - 1, self.threads))
        split_k = 1 if problem.routed else self._split_k(problem, limits, _TEAM_DEPTH)
        return replace(self, threads=threads, split_k=split_k)

    def constants(
        self, limits: Limits, aligned: bool, step: int, per_word: int, bits: int
    ) -> dict[str, int]:
        together = min(self.threads, limits.subgroup_size) if self.feature else _QUAD
        halves = step >= 2 * per_word and step.bit_count() == 1
        halves &= not (bits and self.tile == 1 and step < self.step)
        return {
            "ALIGNED": aligned,
            "THREADS": self.threads,
            "JOINED": together // _QUAD,
            "PAIR": 2 if halves else 1,
            "PER_WORD": per_word,
        }


class Staged(Variant):
    """A workgroup stages a block's operands in shared memory; see gemm_block.glsl."""

    def fitted(self, problem: "Problem", limits: Limits) -> "Variant":
        shader = self.shader
        if shader == "gemm_shared" and SUBGROUPS in limits.features:
            shader = "gemm_shared_subgroups"
        return replace(self, shader=shader, split_k=self._split_k(problem, limits, _BLOCK_DEPTH))

    def constants(
        self, limits: Limits, aligned: bool, step: int, per_word: int, bits: int
    ) -> dict[str, int]:
        constants = {"ALIGNED": aligned, "THREADS": self.threads, "PANELS": self.panels}
        if self.feature == COOPERATIVE:
            constants |= {"M": limits.matrix_side, "N": limits.matrix_columns}
            constants |= {"K": limits.matrix_depth}
            constants |= {"SUBGROUP_COUNT": self.threads // limits.subgroup_size}
        return constants


class Winograd(Variant):
    """A 3x3 convolution in a quarter of the multiplications; see winograd.glsl."""

    POINTS = 36
    SCRATCH_BYTES = 16 << 20
    """The most for the transformed weights, and about that for the transformed pixels and sums."""

    def fitted(self, problem: "Problem", limits: Limits) -> "Variant":
        return self

    @classmethod
    def room(cls, limits: Limits) -> int:
        """How many float32 values that is, for each point."""
        return min(cls.SCRATCH_BYTES, limits.max_binding_bytes // 4) // (4 * cls.POINTS)


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("registers", "gemm", 8, 8, 4),
        Variant("registers-4", "gemm", 4, 8, 4),
        Variant("row", "gemm", 1, 16, 4),
        Variant("half", "gemm_half", 3, 8, 4, 1, FLOAT16, "f16"),
        Variant("dot", "gemm_dot", 4, 32, 4, 1, DOT, "i8"),
        Variant("dot-8", "gemm_dot", 8, 32, 4, 1, DOT, "i8"),
        Gemv("row-team", "gemm_team", 1, 64, 128),
        Gemv("team-4", "gemm_team", 4, 32, 64),
        Gemv("row-subgroups", "gemm_subgroups", 1, 64, 128, feature=SUBGROUPS),
        Gemv("subgroups-4", "gemm_subgroups", 4, 32, 64, feature=SUBGROUPS),
        Gemv("subgroups-8", "gemm_subgroups", 8, 32, 64, feature=SUBGROUPS),
        Staged("shared", "gemm_shared", 32, 16, 64, panels=4),
        Staged("shared-64", "gemm_shared", 64, 16, 64, panels=4),
        Staged("shared-128", "gemm_shared", 128, 16, 128, panels=4),
        Staged("shared-narrow", "gemm_shared", 64, 16, 64, panels=1),
        Staged("cooperative", "gemm_cooperative", 64, 32, 128, 4, COOPERATIVE, "f16"),
        Staged("cooperative-128", "gemm_cooperative", 128, 32, 128, 4, COOPERATIVE, "f16"),
        Staged("cooperative-int8", "gemm_cooperative", 64, 32, 128, 4, COOPERATIVE, "i8"),
        Staged("cooperative-int8-128", "gemm_cooperative", 128, 32, 128, 4, COOPERATIVE, "i8"),
        Winograd("winograd", "winograd_sums", 16, 1, 64),
        Variant("lanes", "gemm_lanes", 6, 16, 8, feature=LANES),
        Variant("lanes-row", "gemm_lanes", 1, 32, 8, feature=LANES),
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
    """Whether the input and the result are float16, and the weights no wider."""
    depthwise: bool
    window: bool = False
    """Whether it is a 3x3 convolution with a stride of one."""
    routed: bool = False
    """Whether an index picks the weights for each of the batch."""
    roundable: bool = False
    """Whether its input may be rounded to int8, and its weights' groups suit that."""

    def __str__(self) -> str:
        return f"{self.batch}x{self.rows}x{self.columns}x{self.depth} {self._kind}"

    @property
    def _kind(self) -> str:
        flags = ("depthwise", self.depthwise), ("3x3", self.window), ("half", self.halves)
        return " ".join([self.weights, *(name for name, is_set in flags if is_set)])

    def tuned_in(self, tuned: Mapping[str, str]) -> str | None:
        """Its entry, by `str`. Symbolic sizes are compared with each, so that they leave guards."""
        sizes = self.depth, self.columns, self.rows, self.batch
        if all(type(size) is int for size in sizes):
            return tuned.get(str(self))
        return next(
            (name for text, name in tuned.items() if _parsed(text) == (self._kind, *sizes)), None
        )

    @property
    def work(self) -> int:
        return 2 * math.prod((self.batch, self.rows, self.columns, self.depth))

    def candidates(self, limits: Limits) -> list[Variant]:
        allowed = (variant for variant in VARIANTS.values() if self._allows(variant, limits))
        return [variant.fitted(self, limits) for variant in allowed]

    def _allows(self, variant: Variant, limits: Limits) -> bool:
        may_round = {
            "": True,
            "f16": self.halves or (limits.rounding and self.weights != "f32"),
            "i8": self.roundable,
        }
        return (
            (variant.feature is None or variant.feature in limits.features)
            and variant.name not in limits.avoided
            and may_round[variant.rounds_to]
            and not (self.depthwise and (isinstance(variant, Gemv | Staged) or variant.rounds_to))
            and (variant.feature != FLOAT16 or (self.halves and self.weights == "f16"))
            and (not self.routed or (isinstance(variant, Gemv) and variant.tile == 1))
            and (not isinstance(variant, Winograd) or self._has_room_for_winograd(limits))
        )

    def _has_room_for_winograd(self, limits: Limits) -> bool:
        weights = self.depth // 9 * round_up(self.columns, PANEL)
        return self.window and weights <= Winograd.room(limits)

    def _gains_by_winograd(self) -> bool:
        """Whether the arithmetic that it saves outweighs writing and reading its transforms."""
        channels = self.depth // 9
        sixteen_values = self.rows * (channels + self.columns) + 16 * channels * self.columns
        return 12 * self.work >= _FLOPS_PER_BYTE * 2 * 4 * Winograd.POINTS * sixteen_values

    def choose(self, limits: Limits, tuned: str | None = None) -> Variant:
        """The forced variant, the tuned one, or the first that suits this class of device."""
        if limits.variant and limits.variant not in VARIANTS:
            raise InputError(f"VKPTE_FORCE names no variant; they are {', '.join(VARIANTS)}")
        on_gpu = limits.gpu or self.routed
        on_cpu = ["lanes-row", "row"] if self.rows == 1 else ["lanes"]
        for name in (
            limits.variant,
            tuned,
            *(self._on_gpu(limits) if on_gpu else on_cpu),
            *VARIANTS,
        ):
            if name in VARIANTS and self._allows(VARIANTS[name], limits):
                return VARIANTS[name].fitted(self, limits)
        raise DeviceError("`vkpte doctor` found every matrix-product kernel wrong on this device")

    def _on_gpu(self, limits: Limits) -> list[str]:
        """The variants that suit the device's profile, best first."""
        profile = limits.profile
        if self.rows == 1:
            names = ["row-subgroups", "row-team", "row"]
        elif self.rows < 16:
            gemv = ["subgroups-4" if self.rows <= 4 else "subgroups-8", "subgroups-4", "team-4"]
            names = (
                [*gemv, "registers-4"] if profile.shared_memory else ["dot", "half", "registers-4"]
            )
        else:
            winograd = ["winograd"] if self.window and self._gains_by_winograd() else []
            tiles = self._shared_tiles() if profile.shared_memory else ["half"]
            matrices = ["cooperative-int8", "cooperative"]
            if profile.matrix_shapes and self.rows > 64:
                matrices = ["cooperative-int8-128", "cooperative-128", *matrices]
            if self.columns <= 2 * PANEL:
                matrices = []
            # Unpacking narrow operands takes the registers that four more rows would.
            is_narrow = self.halves or self.weights != "f32"
            registers = ["registers-4"] if is_narrow else ["registers", "registers-4"]
            names = [*matrices, "dot-8", "dot", *winograd, *tiles, *registers]
        return [name for name in names if _suits(VARIANTS[name], profile)]

    def _shared_tiles(self) -> list[str]:
        if self.columns <= 2 * PANEL:
            return ["shared-narrow"]
        larger = [] if self.rows <= 32 else ["shared-64"] if self.rows <= 64 else ["shared-128"]
        return [*larger, "shared"]


def _suits(variant: Variant, profile: KernelProfile) -> bool:
    habits = {
        SUBGROUPS: profile.shuffles,
        DOT: profile.dot,
        FLOAT16: profile.half_pairs,
        COOPERATIVE: profile.matrix_shapes,
    }
    # Integer totals take as many registers again as the sums do.
    sums = variant.sums * (2 if variant.feature == DOT and variant.tile > _QUAD else 1)
    return bool(habits.get(variant.feature or "", True)) and sums <= profile.sums


@functools.cache
def _parsed(problem: str) -> tuple[str | int, ...]:
    """The kind, and then the sizes from the last, which is the least likely to be symbolic."""
    sizes, _, kind = problem.partition(" ")
    return kind, *map(int, re.findall(r"[0-9]{1,18}", sizes)[::-1])
