"""The versions of ExecuTorch and torch that are tested, and the way to what others may lack."""

import importlib
import re
import warnings
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from vulkan_backend.compat.quiet import quiet

TESTED = (("1.5", "2.13"), ("1.6", "2.15"))
"""Each release of ExecuTorch, with the release of torch that it was built for."""


def warn_if_untested() -> None:
    found = _installed("executorch"), _installed("torch")
    if tuple(re.sub(r"^(\d+\.\d+).*", r"\1", each) for each in found) not in TESTED:
        pairs = " and ".join(f"executorch {e} with torch {t}" for e, t in TESTED)
        warnings.warn(
            f"vkpte is tested with {pairs}, and this is executorch {found[0]} with torch "
            f"{found[1]}; check what you export with `vkpte compare`",
            stacklevel=2,
        )


def shortcut(module: str, name: str) -> Any:
    """A private name that export can do without, or None if this version does not have it."""
    try:
        with quiet():
            return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(unknown)"
