"""Where a file's numbers, time and memory go. Like the runtime, it needs no torch."""

from runtime_shim.debugging.profiler import CallTime, DispatchTime, Profile, profile

__all__ = ["CallTime", "DispatchTime", "Profile", "profile"]
