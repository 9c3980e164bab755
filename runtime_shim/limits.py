"""What a device allows, and the `VKPTE_FORCE` setting that makes it pretend to allow less."""

import dataclasses
import os
from dataclasses import dataclass

from runtime_shim.profiles import CPU, DESKTOP, PROFILES, KernelProfile
from serialization.errors import InputError

# The optional features. Baseline kernels need none.
LANES = "lanes"
"""Buffer device addresses, on a CPU driver that compiles them as lanes.glsl expects."""
SUBGROUPS = "subgroups"
"""Shuffles and quads within subgroups that are full and of a known size."""
STORAGE16 = "storage16"
FLOAT16 = "float16"
COOPERATIVE = "cooperative"
DOT = "dot"
"""Dot products of four 8-bit integers."""

_FACTS = {"subgroup_size", "requires_subgroup_size", "avoided", "software"}
_FACTS |= {"matrix_side", "matrix_columns", "matrix_depth"}


@dataclass(frozen=True)
class Limits:
    max_binding_bytes: int
    max_allocation_bytes: int
    max_groups: int
    """The most workgroups along one axis of a grid."""
    alignment: int
    """The alignment of a binding's offset, in bytes. It is a multiple of `nonCoherentAtomSize`."""
    features: frozenset[str]
    """The optional features in use."""
    subgroup_size: int
    """The subgroup size that shaders run with. Every subgroup is full."""
    matrix_side: int
    """The rows of a cooperative matrix, or 0 if the device has none."""
    profile: KernelProfile
    max_loop: int
    """The most iterations of a shader's loops. Mesa 22 silently leaves them after 65,535 in all."""
    max_bindings: int = 16
    """The most storage buffers in a dispatch. Vulkan promises four; shaders use up to 16."""
    max_work: int = 1 << 33
    """The most arithmetic operations in a dispatch. A larger launch is split."""
    variant: str = ""
    """The matrix-product kernel to use wherever it can be."""
    staging: bool = False
    """Copy through a staging buffer even where device memory can be mapped."""
    noncoherent: bool = False
    """Flush and invalidate even where memory is coherent."""
    unfused: bool = False
    """Dispatch every launch by itself."""
    rounding: bool = False
    """Let a product with narrow weights round its input to float16 or int8."""
    matrix_columns: int = 16
    matrix_depth: int = 16
    """With `matrix_side`, the shape of a product of cooperative matrices."""
    requires_subgroup_size: bool = False
    """Whether pipelines ask for `subgroup_size`. Otherwise it is the device's default."""
    software: bool = False
    """Whether the driver runs on the CPU, whichever kernels it is given."""
    avoided: frozenset[str] = frozenset()
    """The matrix-product kernels that are known to be wrong on this device."""

    @property
    def gpu(self) -> bool:
        """Whether to spread one sum over many threads. A CPU driver does better without."""
        return self.profile != CPU

    @property
    def shuffles(self) -> bool:
        return SUBGROUPS in self.features and self.profile.shuffles

    def with_profile(self, profile: KernelProfile) -> "Limits":
        """`baseline` is Vulkan 1.1 alone, so it gives up the optional features. It also takes the
        commonest subgroup size for granted, so that its sums have one order on every device."""
        if profile.name != "baseline":
            return dataclasses.replace(self, profile=profile)
        return dataclasses.replace(self, profile=profile, features=frozenset(), subgroup_size=32)

    @property
    def lanes(self) -> bool:
        """Whether to use the kernels for CPU drivers, which lanes.glsl describes."""
        return LANES in self.features and not self.gpu


def forced(limits: Limits) -> Limits:
    """Apply `VKPTE_FORCE`, such as `staging,max_groups=7,features=a+b`. It never lifts a limit."""
    names = [field.name for field in dataclasses.fields(Limits) if field.name not in _FACTS]
    for item in filter(None, os.environ.get("VKPTE_FORCE", "").replace(" ", "").split(",")):
        name, _, text = item.partition("=")
        if item == "gpu" or name == "profile":
            if not (profile := DESKTOP if item == "gpu" else PROFILES.get(text)):
                raise InputError(
                    f"VKPTE_FORCE has {item!r}; the profiles are {', '.join(PROFILES)}"
                )
            limits = limits.with_profile(profile)
            continue
        current = getattr(limits, name) if name in names else None
        value: object
        if isinstance(current, frozenset):
            value = current & set(text.split("+"))
        elif isinstance(current, str):
            value = text
        elif isinstance(current, bool) and not text:
            value = True
        elif type(current) is int and text.isdecimal() and int(text) > 0:
            value = (max if name == "alignment" else min)(current, int(text))
        else:
            raise InputError(
                f"VKPTE_FORCE has {item!r}; it takes flags and name=value items from: "
                + ", ".join(["gpu", *names])
            )
        limits = dataclasses.replace(limits, **{name: value})  # type: ignore[arg-type]
    return limits
