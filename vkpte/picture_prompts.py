"""An image as the prompt of a model that reads or describes it."""

import json
from typing import Any

from runtime_shim.generation import EncoderInput, Generator
from runtime_shim.media.images import ImageSteps
from serialization import FormatError, InputError
from serialization.io.records import from_json

OBJECT = "picture.json"


def picture_prompt(generator: Generator, picture: Any) -> EncoderInput:
    """From a path, a PIL image or an array, prepared as the model's image processor would."""
    if OBJECT not in generator.program.objects:
        raise InputError(f"{generator.origin} is no model that writes text for an image")
    try:
        steps = from_json(ImageSteps, json.loads(generator.program.objects[OBJECT]), "it")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{generator.origin}: the object {OBJECT!r}: {error}") from None
    return EncoderInput(steps.apply(picture)[None])
