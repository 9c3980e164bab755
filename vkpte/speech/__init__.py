"""Turns speech into text with a file of Whisper's kind, without torch."""

from vkpte.speech.transcriber import Transcript, Utterance, transcribe

__all__ = ["Transcript", "Utterance", "transcribe"]
