"""Generates text from a language model's .pte file, without torch."""

from runtime_shim.generation.conversation import Conversation
from runtime_shim.generation.generator import EncoderInput, Generator
from runtime_shim.generation.reply import Completion, Reply

__all__ = ["Completion", "Conversation", "EncoderInput", "Generator", "Reply"]
