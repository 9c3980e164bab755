"""Loads a causal model and its tokenizer from a Hugging Face name or folder."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import transformers

from serialization import FileError
from vulkan_backend.capture import first_line
from vulkan_backend.quiet import quiet

ARCHITECTURES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "GPT2LMHeadModel")


def causal_config(source: str) -> Any:
    """The model's configuration, or None if it is not one of `ARCHITECTURES`."""
    if os.path.isfile(source) or (source.endswith(".pt2") and not os.path.isdir(source)):
        return None
    with _loading(source):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    return config if set(config.architectures or ()) & set(ARCHITECTURES) else None


def load_model(source: str) -> Any:
    """In the checkpoint's own dtype."""
    with _loading(source):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(found["missing_keys"]):
        raise FileError(f"{source}: the checkpoint lacks {len(missing)} weights, as {missing[0]!r}")
    return model.eval().requires_grad_(False)


def load_tokenizer(source: str) -> Any:
    """None if the checkpoint has none that the `tokenizers` library runs."""
    try:
        with _loading(source):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except FileError:
        return None
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    is_empty = len(tokenizer) <= len(tokenizer.added_tokens_decoder)
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") and not is_empty else None


@contextlib.contextmanager
def _loading(source: str) -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with quiet():
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise FileError(f"{source}: cannot load the model: {first_line(error)}") from error
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
