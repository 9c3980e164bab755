"""Every operator that the runtime runs, by family. Importing a module registers its operators."""

import importlib
import pkgutil

from runtime_shim.operators.registry import OPERATORS, canonical_name

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATORS", "canonical_name"]
