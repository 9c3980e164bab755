"""Where a file's numbers, time and memory go. Like the runtime, it needs no torch."""

from runtime_shim.debugging.captures import Capture, capture
from runtime_shim.debugging.etdump import ETDumpRecorder
from runtime_shim.debugging.footprint import Footprint, predict_memory
from runtime_shim.debugging.profiler import CallTime, DispatchTime, Profile, profile

__all__ = [
    "CallTime",
    "Capture",
    "DispatchTime",
    "ETDumpRecorder",
    "Footprint",
    "Profile",
    "capture",
    "predict_memory",
    "profile",
]
