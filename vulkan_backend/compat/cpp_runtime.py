"""ExecuTorch's C++ runtime through its Python bindings, which the benchmarks compare with."""

from typing import Any

from executorch.extension.pybindings import portable_lib


def load_module(path: str) -> Any:
    return portable_lib._load_for_executorch(path)
