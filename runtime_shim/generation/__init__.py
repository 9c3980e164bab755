"""Generates text from a language model's .pte file, without torch."""

from runtime_shim.generation.generator import Completion, Generator

__all__ = ["Completion", "Generator"]
