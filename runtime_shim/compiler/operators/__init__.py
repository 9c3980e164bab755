"""Every operator that the runtime runs, by family. Importing a module registers its operators."""

import importlib
import pkgutil

from runtime_shim.compiler.operators.registry import OPERATORS, canonical_name

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["OPERATORS", "canonical_name"]
