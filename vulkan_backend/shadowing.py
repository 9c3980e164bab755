"""Fails the import, by name, when a user's own `serialization` module hides ours."""

import importlib.util
import os

_spec = importlib.util.find_spec("serialization")
_found = _spec.origin if _spec else None
if _found and not os.path.exists(os.path.join(os.path.dirname(_found), "vk", "delegate_blob.py")):
    raise ImportError(
        f"{_found} hides vkpte's `serialization` package; rename it, or run from another folder",
        name="serialization",
        path=_found,
    )
