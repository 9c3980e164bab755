"""Fails the import, by name, when a user's own `serialization` module hides ours."""

import importlib.util
import sys
from importlib.machinery import PathFinder

_spec = importlib.util.find_spec("serialization")
# A frozen app has its modules in an archive, where only its own importer need find them.
if _spec and _spec.origin and not getattr(sys, "frozen", False):
    _folders = _spec.submodule_search_locations or []
    if not PathFinder.find_spec("serialization.inline_layout", _folders):
        raise ImportError(
            f"{_spec.origin} hides vkpte's `serialization` package; rename it, or run from another "
            "folder",
            name="serialization",
            path=_spec.origin,
        )
