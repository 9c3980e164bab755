"""Finds the fastest kernel variant for each of a program's matrix products on its device."""

from runtime_shim.tuning.tuner import Tuned, tune

__all__ = ["Tuned", "tune"]
