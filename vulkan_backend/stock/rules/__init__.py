"""Rules that write each operator as C++ calls, by family. Importing a module registers them."""

import importlib
import pkgutil

from vulkan_backend.stock.rules.registry import RULES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["RULES"]
