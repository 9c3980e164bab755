"""Chooses each matrix's grid, and makes the constants that hold it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantiser:
    kind: str
    group_size: int
