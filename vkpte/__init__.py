"""What stands on the exporter and the runtime.

From a checkpoint to a file, with torch: `sources`, `causal`, `seq2seq` and `checking`.
From a file to an answer, without torch: `tasks`, `speech` and `picture_prompts`.
The tools: `debugging`, `doctor` and `bench`, with their `reports`. `cli` is the command line.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

    from runtime_shim.notes import InputNote
    from serialization.io.byte_range import StrPath
    from serialization.model import Source
    from vkpte.tasks import TaskPipeline

__all__ = ["InputNote", "pipeline", "read_audio", "read_image"]


def __getattr__(name: str) -> Any:
    if name != "InputNote":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from runtime_shim.notes import InputNote

    return InputNote


def pipeline(path: "Source", **options: Any) -> "TaskPipeline":
    """Open a file that knows its task, to call with texts, images or audio.

    Args:
        options: as for `runtime_shim.load`, such as `device` and `memory_budget`.
    """
    # Imported here so that `import vkpte` costs nothing.
    from vkpte.tasks import TaskPipeline

    return TaskPipeline(path, **options)


def read_audio(path: "StrPath", rate: int) -> "np.ndarray":
    """Any file that FFmpeg decodes, as one channel of float32 samples at `rate` a second."""
    from runtime_shim.media import audio

    return audio.read_audio(path, rate)


def read_image(path: "StrPath") -> "Image":
    """Any file that Pillow reads, or a HEIC one, as an upright RGB image."""
    from runtime_shim.media import images

    image: Image = images.read_image(path)
    return image
