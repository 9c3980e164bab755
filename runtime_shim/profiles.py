"""Each class of GPU's limits and habits, which decide its kernels.

The figures follow what each class's compiler makes of our shaders (`benchmarks/compilers.py`), and
the size of a typical member. Vulkan tells neither.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class KernelProfile:
    name: str
    sums: int
    """How many sums a thread can hold without spilling or crowding out other threads."""
    workgroups: int
    """How many workgroups fill the device."""
    shared_memory: bool = False
    """Whether staging operands in shared memory pays. A phone's is scarce, or ordinary memory."""
    shuffles: bool = False
    """Whether subgroup shuffles pay."""
    dot: str = ""
    """Its fast dot product of four bytes: "signed", "mixed" (unsigned by signed), or none."""
    half_pairs: bool = False
    """Whether one instruction multiplies two float16 values, as they lie in a word."""
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()
    """The cooperative matrices worth using, as (M, N, K), best first."""

    @property
    def threads(self) -> int:
        """How many threads fill the device."""
        return 256 * self.workgroups

    def narrowed(self, signed_dot: bool, mixed_dot: bool) -> "KernelProfile":
        """For a member of the class that accelerates these forms of dot product."""
        fast = [form for form, is_fast in (("signed", signed_dot), ("mixed", mixed_dot)) if is_fast]
        dot = self.dot and (self.dot if self.dot in fast else next(iter(fast), ""))
        # AMD's own driver offers matrices on cards that emulate them. The mixed dot product came
        # with the first that do not.
        emulates = self.name == "amd" and not mixed_dot
        return replace(self, dot=dot, matrix_shapes=() if emulates else self.matrix_shapes)


_SQUARE = 16, 16, 16
_CARD: dict[str, Any] = {"shared_memory": True, "shuffles": True, "dot": "signed"}
PROFILES = {
    profile.name: profile
    for profile in (
        KernelProfile("baseline", 16, 64),
        KernelProfile("adreno", 32, 64, shuffles=True, dot="mixed"),
        KernelProfile("mali", 16, 64, dot="signed", half_pairs=True),
        KernelProfile("apple", 32, 128, shared_memory=True, shuffles=True),
        KernelProfile("amd", 64, 192, **_CARD, matrix_shapes=(_SQUARE,)),
        KernelProfile("nvidia", 64, 256, **_CARD, matrix_shapes=(_SQUARE, (16, 8, 16))),
        # Arc A's matrices, 8 by 8 by 16, are slower than its dot products.
        KernelProfile("intel", 32, 128, **_CARD, matrix_shapes=((8, 16, 16),)),
        KernelProfile("cpu", 16, 64, shuffles=True, matrix_shapes=(_SQUARE, (8, 8, 8))),
    )
}
CPU = PROFILES["cpu"]
DESKTOP = PROFILES["amd"]
"""What `VKPTE_FORCE=gpu` stands for."""

_BY_VENDOR = {0x5143: "adreno", 0x13B5: "mali", 0x106B: "apple"}
_BY_VENDOR |= {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel"}
_HONEYKRISP = 26  # The VkDriverId of Mesa's driver for Apple's GPUs, whose vendor is Mesa.


def profile_for(vendor: int, driver: int, is_software: bool) -> KernelProfile:
    """By a device's vendor ID and VkDriverId. One that is not known gets `baseline`."""
    if is_software:
        return CPU
    return PROFILES["apple" if driver == _HONEYKRISP else _BY_VENDOR.get(vendor, "baseline")]
