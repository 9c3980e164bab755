"""What every load from a Hugging Face name or folder has in common."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from serialization.errors import FileError, first_line
from vkpte.files.file_kinds import mistaken_kind
from vulkan_backend.compat.quiet import quiet

TOKENIZER_FILES = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "*.model",
)
MEDIA_FILES = ("*processor_config.json",)
_MODEL_FILES = ("config.json", "*.index.json", "*.safetensors", "pytorch_model*.bin")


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
            raise FileError(f"{source}: cannot load the model: {_cause(source, error)}") from error
        finally:
            if had_bars:
                transformers.logging.enable_progress_bar()


def named_class(config: Any) -> Any:
    """The first of its architectures that transformers has and that is for inference, or None."""
    import transformers

    names = (name for name in config.architectures or () if not name.endswith("ForPreTraining"))
    return next(filter(None, (getattr(transformers, name, None) for name in names)), None)


def trial_load(source: str) -> tuple[Any, dict[str, Any]]:
    """A model only to look at, and how its weights fit. A wrong shape is listed, not raised."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    model, found = (named_class(config) or transformers.AutoModel).from_pretrained(
        source, trust_remote_code=False, ignore_mismatched_sizes=True, output_loading_info=True
    )
    return model, found


def missing_weights(source: str, loading_info: dict[str, Any]) -> str:
    """A message on the weights that the checkpoint lacks, or "". transformers makes them random."""
    missing = sorted(loading_info["missing_keys"])
    return (
        f"{source}: the checkpoint lacks {len(missing)} weights, as {missing[0]!r}"
        if missing
        else ""
    )


def unused_keys(model: Any, loading_info: dict[str, Any]) -> list[str]:
    """Old checkpoints also hold buffers that the model now makes itself. Those do not count."""
    made = ("num_batches_tracked", *(name for name, _ in model.base_model.named_buffers()))
    return sorted(key for key in loading_info["unexpected_keys"] if not key.endswith(made))


def unused_weights(source: str, model: Any, loading_info: dict[str, Any]) -> str:
    """A message on the checkpoint's weights that the model does not use, or "" if it uses all."""
    if not (unused := unused_keys(model, loading_info)):
        return ""
    return (
        f"{source}: a {type(model).__name__} leaves {len(unused)} of the checkpoint's weights "
        f"unused, as {unused[0]!r}"
    )


def local_file(source: str, name: str) -> Path | None:
    """One file of the checkpoint, downloaded if need be. None if there is none to be had."""
    from transformers.utils import cached_file

    with quiet(), contextlib.suppress(OSError):
        return Path(path) if (path := cached_file(source, name)) else None
    return None


def files_of(source: str, patterns: Iterable[str]) -> list[Path]:
    """The checkpoint's matching files. From Hugging Face, only those that are downloaded count."""
    folder = _folder(source)
    return [path for each in patterns for path in sorted(folder.glob(each))] if folder else []


def damaged_file(source: str, patterns: Iterable[str]) -> str:
    """Names the first of these files that cannot be read, and why. Empty if all can."""
    from safetensors import SafetensorError, safe_open

    for path in files_of(source, patterns):
        if (kind := mistaken_kind(path)) and "torch" not in kind:
            return f"{path.name}: {kind}"
        try:
            if path.suffix == ".json":
                # As transformers reads it, so that a byte order mark is found.
                json.loads(path.read_text(encoding="utf-8"))
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")
        except OSError as error:
            return f"{path.name}: cannot open: {error.strerror or error}"
        except ValueError as error:
            return f"{path.name} is not JSON in UTF-8 without a byte order mark: {error}"
        except SafetensorError as error:
            return f"{path.name} is damaged or cut short: {error}"
    return ""


def _folder(source: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(source):
        return Path(source)
    with contextlib.suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(source, "config.json"), str):
            return Path(config).parent
    return None


def _cause(source: str, error: Exception) -> str:
    """transformers' own errors seldom say which file or weight is at fault."""
    from huggingface_hub.errors import HFValidationError

    said = first_line(error)
    if isinstance(error, ImportError):
        return " ".join(str(error).split()).partition(" Please note")[0]
    if isinstance(error.__cause__, HFValidationError):
        return "no such file or folder"
    if _folder(source) is None:
        return f"no such folder here, and Hugging Face did not give it: {said}"
    if not files_of(source, ["config.json"]):
        inner = files_of(source, ["*/config.json", "snapshots/*/config.json"])
        return "the folder has no config.json" + (f"; try {inner[0].parent}" if inner else "")
    if "ignore_mismatched_sizes" in str(error):
        return _mismatch(source) or said
    problem = damaged_file(source, (*_MODEL_FILES, *TOKENIZER_FILES, *MEDIA_FILES))
    # The damaged file may not be the one that failed, so the library's words stay.
    return problem if said in problem else f"{problem} ({said})" if problem else said


def _mismatch(source: str) -> str:
    with contextlib.suppress(Exception):
        name, stored, wanted = min(wrong := trial_load(source)[1]["mismatched_keys"])
        return (
            f"config.json and the weights disagree in {len(wrong)} shapes: {name!r} is "
            f"{list(stored)} in the checkpoint, and {list(wanted)} by config.json"
        )
    return ""


def checkpoint_config(source: str) -> Any:
    """The configuration of a Hugging Face name or folder, or None if the source names a file."""
    if os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source)):
        return None
    with loading(source) as transformers:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
