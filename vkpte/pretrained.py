"""What every load from a Hugging Face name or folder has in common."""

import contextlib
from collections.abc import Iterator
from typing import Any

from serialization.errors import FileError, first_line
from vulkan_backend.quiet import quiet


@contextlib.contextmanager
def loading(source: str) -> Iterator[Any]:
    """Gives transformers, silenced, and turns its failures into one line."""
    with quiet():
        import transformers  # Slow, and a .pt2 file does without it.

        had_bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            yield transformers
        except MemoryError:
            raise
        except Exception as error:
            raise FileError(f"{source}: cannot load the model: {first_line(error)}") from error
        finally:
            if had_bars:
                transformers.logging.enable_progress_bar()


def missing_weights(source: str, loading_info: dict[str, Any]) -> str:
    """Empty if there are none. transformers fills them at random, and its warning is silenced."""
    missing = sorted(loading_info["missing_keys"])
    return (
        f"{source}: the checkpoint lacks {len(missing)} weights, as {missing[0]!r}"
        if missing
        else ""
    )
