"""How much device memory a program may take in all, and how much of that its weights get."""

from typing import Literal

from serialization.errors import InputError

MemoryLimit = int | Literal["auto"] | None

_FREE_SHARE = 0.9  # The driver needs some for pipelines and command buffers.
_LEAST_AUTOMATIC_BUDGET = 64 << 20


class StreamingNote(UserWarning):
    """A model does not fit its memory limit, so its weights are read again in each run."""


def automatic_limit(free: int | None, held: int) -> int | None:
    """`held` is what the program has already. None is no limit."""
    return None if free is None else int(free * _FREE_SHARE) + held


def smaller_budget(allowed: int, weights: int, others: int, least: int | None) -> int | None:
    """The budget that keeps a program to `allowed` bytes, or None if its weights need no less.

    A budget under `least` is refused. None is for the automatic limit, which refuses nothing,
    since the driver may still find room.
    """
    if weights + others <= allowed:
        return None
    # Some is kept back, so that not each new shape shrinks the budget again.
    budget = (allowed - others) * 7 // 8
    if least is None:
        budget = max(budget, _LEAST_AUTOMATIC_BUDGET)
        return budget if budget < weights else None
    if budget < least:
        raise InputError(
            f"memory_limit is {allowed:,} bytes, and activations and state alone need "
            f"{others:,}; raise it, or use smaller inputs"
        )
    return budget


def limit_for(budget: int, others: int) -> int:
    """A limit under which `smaller_budget` leaves this much."""
    return others + -(-budget * 8 // 7)
