"""Loads a Hugging Face name or folder as its publisher meant it, or says why it cannot."""

from vkpte.sources.pretrained.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
