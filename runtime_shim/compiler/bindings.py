"""Which bytes a shader's operands cover, and through which bindings it reaches them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from runtime_shim.compiler.tensor import Scratch, Storage, Tensor
from runtime_shim.player.weight import Weight
from serialization.errors import UnsupportedError
from serialization.rounding import round_up


class Window(NamedTuple):
    """The bytes of a storage that one binding covers."""

    storage: Storage
    start: int
    size: int
    written: bool


def window_of(tensor: Tensor, alignment: int, written: bool = False) -> Window:
    storage, (low, high) = tensor.storage, tensor.span()
    if low < 0 or high > storage.size:
        raise ValueError(f"a view of shape {tensor.shape} reaches outside its tensor")
    if low == 0 and high == storage.size:
        return Window(storage, 0, round_up(storage.nbytes, 16), written)
    bits, granule = storage.bits, storage.granule
    start = low // granule * granule * bits // 8 // alignment * alignment
    end = round_up(round_up(high, granule) * bits, 128) // 8
    return Window(storage, start, end - start, written)


def routes_of(windows: Sequence[Window | None], can_fail: bool, most: int) -> tuple[int, ...]:
    """The binding of each operand, and then of the status word. What goes unused gets the first.

    Usually each has its own. On a device with too few, activations share one, which then covers
    the arena between them.
    """
    homes: list[Hashable] = [window and slot + 1 for slot, window in enumerate(windows)]
    if len(windows) - homes.count(None) + can_fail > most:
        homes = list(map(_home, windows))
    homes.append("status" if can_fail else None)
    numbers = {home: at for at, home in enumerate(dict.fromkeys(filter(None, homes)), 1)}
    if len(numbers) > most:
        raise UnsupportedError(f"it needs {len(numbers)} buffers, and the device binds {most}")
    return tuple([numbers.get(home, 1) for home in homes])


def _home(window: Window | None) -> Hashable:
    """Equal for windows that are sure to lie in one buffer."""
    if window is None or isinstance(window.storage, Weight):
        return window
    return Scratch if isinstance(window.storage, Scratch) else window.storage
