"""The command line, `pipeline()`, and the tools that need both the exporter and the runtime."""

from typing import TYPE_CHECKING, Any

from vkpte.notes import InputNote

if TYPE_CHECKING:
    from serialization.model import Source
    from vkpte.tasks import TaskPipeline

__all__ = ["InputNote", "pipeline"]


def pipeline(path: "Source", **options: Any) -> "TaskPipeline":
    """Open a file that knows its task, to call with texts, pictures or sounds.

    Args:
        options: as for `runtime_shim.load`, such as `device` and `memory_budget`.
    """
    # Imported here so that `import vkpte` costs nothing.
    from vkpte.tasks import TaskPipeline

    return TaskPipeline(path, **options)
