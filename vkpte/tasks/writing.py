"""Answers with the text that an encoder-decoder writes."""

import warnings
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from runtime_shim.generation import Completion, EncoderInput, Generator
from runtime_shim.notes import InputNote
from serialization.errors import InputError
from serialization.extras.generation import TOKENIZER
from vkpte import picture_prompts, speech
from vkpte.speech.settings import OBJECT as SPEECH
from vkpte.tasks.choices import IMAGE_TO_TEXT, SPEECH_TO_TEXT, TEXT_TO_TEXT, Choices
from vkpte.tasks.texts import TextEncoder, TextSteps, read_texts, token_inputs

_LIMITS = {
    "max_tokens": "the most that max_tokens or the model allows",
    "context": "where the file's context is full",
    "max_time": "at the max_time of the model's generation settings",
}


class TextWriter:
    """Items take turns, since the file's cache holds one."""

    prompts: Collection[str] = ()

    def __init__(self, generator: Generator) -> None:
        self._generator, self.program = generator, generator.program
        self.task, self.kinds = TEXT_TO_TEXT, ("text",)
        if SPEECH in self.program.objects:
            self.task, self.kinds = SPEECH_TO_TEXT, ("audio",)
        elif picture_prompts.OBJECT in self.program.objects:
            self.task, self.kinds = IMAGE_TO_TEXT, ("image",)

    def answer(self, items: Sequence[tuple[str, Any]], choices: Choices) -> list[dict[str, Any]]:
        return [{"text": self._write(name, item, choices)} for name, item in items]

    def close(self) -> None:
        self._generator.close()

    @cached_property
    def _encoder(self) -> TextEncoder:
        generator = self._generator
        content = self.program.objects[TOKENIZER]
        return TextEncoder(content, TextSteps(), generator.context, generator.origin)

    def _write(self, name: str, item: Any, choices: Choices) -> str:
        generator, most = self._generator, choices.max_tokens
        if self.task == SPEECH_TO_TEXT:
            heard = speech.transcribe(generator, item, language=choices.language, max_tokens=most)
            _note_cut(name, heard.windows)
            return heard.text
        prompt: Any
        if self.task == IMAGE_TO_TEXT:
            prompt = picture_prompts.picture_prompt(generator, item)
        else:
            prompt, *pair = read_texts(item, name)
            if pair:
                raise InputError(f"{name} is a pair, and {generator.origin} takes single texts")
            tokens = self._encoder.encode((prompt,), name, choices.truncation)
            prompt = EncoderInput(token_inputs(tokens)["input_ids"][None])
        written = generator.generate(prompt, max_tokens=most)
        _note_cut(name, [written])
        return written.text


def _note_cut(name: str, parts: Sequence[Completion]) -> None:
    if cut := next((part for part in parts if part.stop in _LIMITS), None):
        message = f"the answer to {name} stops at {len(cut.tokens)} tokens, {_LIMITS[cut.stop]}"
        warnings.warn(message, InputNote, stacklevel=2)
