"""Turns a text, an image or audio into a row of inputs that fits a method of the file."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runtime_shim.media.images import read_image
from runtime_shim.media.sizing import Size
from serialization.errors import FormatError, InputError
from serialization.extras.generation import TOKENIZER
from vkpte.tasks.batching import Batcher, Row
from vkpte.tasks.choices import Choices
from vkpte.tasks.record import MAIN_INPUTS, TASK, TEXT_LABELS, TaskRecord
from vkpte.tasks.texts import TextEncoder, read_texts, token_inputs


class Prepared(NamedTuple):
    row: Row
    text: str = ""
    encoding: Any = None
    size: Size = (0, 0)
    """An image's own height and width."""


class Preparer:
    """`batchers` has the method that takes each kind of item."""

    def __init__(
        self,
        task: TaskRecord,
        batchers: Mapping[str, Batcher],
        objects: Mapping[str, bytes],
        origin: str,
    ) -> None:
        self._task, self._batchers, self._origin = task, batchers, origin
        if "text" in batchers and (steps := task.text):
            if TOKENIZER not in objects:
                raise FormatError(
                    f"{origin}: the object {TASK!r} needs the object {TOKENIZER!r}; export the "
                    "model again"
                )
            if steps.cuts is None:
                steps = dataclasses.replace(steps, cuts=task.name != TEXT_LABELS)
            self.encoder = TextEncoder(objects[TOKENIZER], steps, self._lengths("text")[1], origin)

    def prepare(self, kind: str, name: str, item: Any, choices: Choices) -> Prepared:
        """`name` is what to call the item in a message."""
        if kind == "text":
            return self._text(name, item, choices)
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else name
        return self._image(name, item) if kind == "image" else self._audio(name, item)

    def _lengths(self, kind: str) -> tuple[int, int]:
        return self._batchers[kind].lengths(MAIN_INPUTS[kind])

    def _text(self, name: str, item: Any, choices: Choices) -> Prepared:
        steps, (shortest, longest) = self.encoder.steps, self._lengths("text")
        text, *pair = read_texts(item, name, steps.keeps_empty_pair)
        if pair and self._task.name not in (TEXT_LABELS, ""):
            raise InputError(
                f"{name} is a pair, and {self._origin} is for {self._task.name}, which takes "
                "single texts; several go in a list"
            )
        chosen = choices.prompt_name
        prompt = steps.default_prompt if chosen is None else steps.prompts[chosen]
        encoding = self.encoder.encode((prompt + text, *pair), name, choices.truncation)
        if steps.always_pads and steps.pad_id is not None:
            encoding.pad(min(steps.max_tokens or longest, longest), pad_id=steps.pad_id)
        if steps.pad_id is None and len(encoding) < shortest:
            cause = "would change this model's answer" if self._task.name else "would be output too"
            raise InputError(
                f"{name} has {len(encoding)} tokens, and {self._origin} takes no fewer than "
                f"{shortest}; padding {cause}, so export it with --max-length"
            )
        return Prepared(token_inputs(encoding), text, encoding)

    def _image(self, name: str, item: Any) -> Prepared:
        assert self._task.image
        pixels = self._task.image.apply(image := read_image(item))
        spec = self._batchers["image"].input(MAIN_INPUTS["image"])
        lows, highs = (list(shape or ())[-2:] for shape in (spec.min_shape, spec.shape))
        if not all(map(lambda a, b, c: a <= b <= c, lows, pixels.shape[1:], highs)):
            takes = f"exactly {lows}" if lows == highs else f"from {lows} to {highs}"
            raise InputError(
                f"{name} is resized to a height and a width of {list(pixels.shape[1:])}, and "
                f"{self._origin} takes {takes}; crop it"
            )
        return Prepared({"pixel_values": pixels}, size=(image.height, image.width))

    def _audio(self, name: str, item: Any) -> Prepared:
        steps, (shortest, longest) = self._task.audio, self._lengths("audio")
        assert steps
        samples = steps.samples(item)
        if not shortest <= len(samples) <= longest:
            has, low, high = (f"{n / steps.rate:g}" for n in (len(samples), shortest, longest))
            takes = f"exactly {low}" if shortest == longest else f"from {low} to {high}"
            remedy = f"; export it with --max-length {max(len(samples), longest)}"
            raise InputError(
                f"{name} lasts {has} s, and {self._origin} takes {takes} s"
                + remedy * (len(samples) > longest or shortest == longest)
            )
        return Prepared(
            {"input_values": samples, "attention_mask": np.ones(len(samples), np.int32)}
        )
