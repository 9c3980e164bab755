"""From a text, image or audio to the answer, for a file that knows its task. Needs no torch."""

import runtime_shim.shadowing  # noqa: F401 - must run before anything imports `serialization`.
from vkpte.tasks.pipeline import TaskPipeline

__all__ = ["TaskPipeline"]
