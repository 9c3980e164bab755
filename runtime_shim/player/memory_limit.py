"""How much device memory a program may take in all."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from runtime_shim.player.device import Device

MemoryLimit = int | Literal["auto"] | None

_FREE_SHARE = 0.9  # The driver needs some for pipelines and command buffers.


class StreamingNote(UserWarning):
    """A model does not fit its memory limit, so its weights are read again in each run."""


def bytes_allowed(limit: MemoryLimit, device: "Device", held: int) -> int | None:
    """`held` is what the program has already. None is no limit."""
    if limit != "auto":
        return limit
    free = device.free_bytes()
    return None if free is None else int(free * _FREE_SHARE) + held
