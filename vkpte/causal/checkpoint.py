"""One-call forms of `Checkpoint`, for the benchmarks."""

from pathlib import Path
from typing import Any

from vkpte.pretrained import Checkpoint


def causal_config(source: str) -> Any:
    """The model's configuration, or None if it is not a causal language model."""
    checkpoint = Checkpoint(source)
    return checkpoint.config if checkpoint.causal_class else None


def load_model(source: str, spill_folder: Path | None = None) -> Any:
    return Checkpoint(source, spill_folder=spill_folder).causal_model()


def load_tokenizer(source: str) -> Any:
    return Checkpoint(source).generation_tokenizer()
