"""The kinds of device that a model is compiled for when none is at hand."""

import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from runtime_shim.limits import COOPERATIVE, DOT, FLOAT16, LANES, STORAGE16, SUBGROUPS, Limits
from runtime_shim.profiles import PROFILES
from serialization.plan import Pipeline
from serialization.plan.compiled import Needs

FEWEST_BINDINGS = 4
"""All that Vulkan promises. Some operators need more, so a model may have no plans for it."""

_HALVES = STORAGE16, FLOAT16
_CARD = *_HALVES, SUBGROUPS, DOT
_PHONE_BINDING_BYTES = 1 << 27
# The SPIR-V capabilities that the optional features give.
_CAPABILITIES = {9: Needs.FLOAT16, 4433: Needs.STORAGE16, 5347: Needs.LANES}
_CAPABILITIES |= {11: Needs.LANES, 6019: Needs.DOT, 6022: Needs.COOPERATIVE}
_OP_CAPABILITY = 2 << 16 | 17


def _limits(profile: str, subgroup_size: int, *features: str, **others: Any) -> Limits:
    """What nearly every member of the class allows. The C player checks that its device does."""
    is_card = profile in ("amd", "nvidia", "intel")
    rows, columns, depth = (
        PROFILES[profile].matrix_shapes[0] if COOPERATIVE in features else (0,) * 3
    )
    limits = Limits(
        max_binding_bytes=1 << 30 if is_card else _PHONE_BINDING_BYTES,
        max_allocation_bytes=1 << 30,
        max_groups=65535,
        alignment=256,
        features=frozenset(features),
        subgroup_size=subgroup_size,
        matrix_side=rows,
        matrix_columns=columns,
        matrix_depth=depth,
        profile=PROFILES[profile],
        # These two let `baseline` and `cpu` run on any CPU driver.
        max_loop=60_000 if profile in ("baseline", "cpu") else 1 << 24,
        software=profile in ("baseline", "cpu"),
        max_work=4_000_000_000,  # One submit's worth, on a slow phone.
    )
    return replace(limits, **others)


def _card(profile: str, subgroup_size: int) -> list[Limits]:
    return [_limits(profile, subgroup_size, *_CARD, *more) for more in ([COOPERATIVE], [])]


TARGETS = {
    "adreno": [_limits("adreno", 64, *_CARD), _limits("adreno", 64)],
    "mali": [_limits("mali", 16, *_HALVES, DOT)],
    "apple": [_limits("apple", 32, *_HALVES, SUBGROUPS)],
    "amd": _card("amd", 32),
    "nvidia": _card("nvidia", 32),
    "intel": _card("intel", 16),
    "cpu": [_limits("cpu", 8, *_HALVES, SUBGROUPS, LANES), _limits("cpu", 8)],
    "baseline": [_limits("baseline", 32, max_bindings=n) for n in (12, FEWEST_BINDINGS)],
}
"""Each profile's limits, for its best members first."""

GPU_PROFILES = tuple(name for name in TARGETS if name != "cpu")


def needs_of(pipelines: Iterable[Pipeline], limits: Limits) -> Needs:
    """What the pipelines really use, which is often less than `limits` offered them."""
    needs = Needs(0) if limits.software else Needs.UNPACKS_HALVES
    for pipeline in pipelines:
        needs |= Needs.SUBGROUPS if pipeline.full_subgroups else 0
        # A module's capabilities come first, after a header of five words.
        for instruction, capability in struct.iter_unpack("<II", pipeline.code[20:][: 8 * 32]):
            if instruction != _OP_CAPABILITY:
                break
            needs |= _CAPABILITIES.get(capability, 0)
    if Needs.DOT in needs and not limits.software:
        needs |= Needs.FAST_MIXED_DOT if limits.profile.dot == "mixed" else Needs.FAST_SIGNED_DOT
    if Needs.COOPERATIVE in needs and limits.profile.name == "amd":
        needs |= Needs.FAST_MIXED_DOT  # As in `KernelProfile.narrowed`.
    if limits.software and FLOAT16 in limits.features:
        needs |= Needs.UNPACKS_HALVES
    return needs


def offers(limits: Limits, needs: Needs, bindings: int) -> bool:
    """Whether a device with only `limits` could run plans that have these needs."""
    features = (LANES, SUBGROUPS, STORAGE16, FLOAT16, COOPERATIVE, DOT)
    lacking = [name for name in features if name not in limits.features]
    return bindings <= limits.max_bindings and not (
        any(Needs[name.upper()] in needs for name in lacking)
        or (limits.software and Needs.UNPACKS_HALVES in needs)
    )
