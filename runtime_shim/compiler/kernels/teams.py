"""How the threads of a kernel share its lines; see team.glsl and quads.glsl."""

from typing import Any, NamedTuple

from runtime_shim.compiler.launch import WORKGROUP
from runtime_shim.compiler.symbolic import sym_max, sym_min
from runtime_shim.compiler.tensor import F32, Tensor
from runtime_shim.limits import Limits
from serialization.plan.packing import Encoding

_LEAST_SHARE = 16  # With fewer elements to a member, joining their results is most of the work.
_WIDEST_PITCH = 16  # So many neighbouring words are a whole line of a GPU's cache, or half of one.


class LineTeam(NamedTuple):
    size: int = 1
    pitch: int = 1

    @classmethod
    def for_lines(cls, limits: Limits, x: Tensor) -> "LineTeam":
        """For the lines along the last axis. A CPU driver does best with a thread to a line."""
        length, pitch = x.shape[-1], _power_of_two(sym_min(abs(x.strides[-1]), _WIDEST_PITCH))
        if not limits.gpu or (
            pitch == _WIDEST_PITCH and x.count >= limits.profile.threads * length
        ):
            return cls()
        size = _power_of_two(sym_min(length // _LEAST_SHARE, WORKGROUP // pitch))
        return cls(size, pitch) if size > 1 else cls()

    @property
    def constants(self) -> dict[str, Any]:
        return {"TEAM": self.size, "PITCH": self.pitch}

    def shader(self, name: str, limits: Limits) -> str:
        """The name of this device's form of a shader that includes team.glsl."""
        return f"{name}_subgroups" if self.size > 1 and limits.shuffles else name


def is_in_quads(x: Tensor) -> bool:
    """Whether its lines can be read and written four floats at a time."""
    is_stored = x.storage.encoding in (F32, Encoding.F16, Encoding.BF16)
    starts = x.offset, x.shape[-1], *x.strides[:-1]
    return is_stored and x.strides[-1] == 1 and all(n % 4 == 0 for n in starts)


def _power_of_two(most: int) -> int:
    return 1 << int(sym_max(most.bit_length() - 1, 0))
