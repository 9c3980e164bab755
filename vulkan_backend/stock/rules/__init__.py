"""How each operator is said to the C++ runtime, by family. Importing a module registers it."""

import importlib
import pkgutil

from vulkan_backend.stock.rules.registry import RULES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES"]
