"""Finds how a chat model takes images, by running it on a message that has some.

Nothing here knows an architecture. A way is taken only if the tower and the cached decoder, fed as
the runtime feeds them, give the logits of the model's own forward on its own processor's inputs.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.export import Dim

from runtime_shim.generation.text import Codec
from runtime_shim.generation.vision import ImageToken, Tile, Vision
from serialization.errors import ExportError, VkpteError
from serialization.extras.generation import Settings
from vkpte.causal.methods import Decode, ImageFeed, Recipe
from vkpte.causal.objects import template_variables, tokenizer_objects
from vkpte.causal.probing import TOLERANCE, trying
from vkpte.causal.tower import Tower, as_float32, embeddings_of
from vkpte.sources import media
from vkpte.sources.paging import PagingOut
from vkpte.sources.vision_steps import chat_inputs, shapes_by_arrangement
from vulkan_backend.compat.programs import attributes_restored
from vulkan_backend.compat.quiet import quiet

_GRIDS = (5, 7), (6, 3)
"""In tokens: wide and tall, and larger than a tower's windows without being multiples of them."""

_NARROWEST = 200
"""The largest aspect ratio that such a processor takes."""

Call = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Sight:
    """A tower and a way to feed its embeddings, with the sample that showed them to work."""

    vision: Vision
    tower: Tower
    feed: ImageFeed
    tokens: list[int]
    embeddings: dict[Tile, np.ndarray]
    """For each of the sample's tiles, in order."""
    inputs: dict[str, Any]
    """The same sample for the model's own forward, with its tower's results in place of pixels."""

    def calls(self, chunk: int) -> Iterator[Call]:
        """The sample as the inputs of `decode`."""
        start, vision = 0, self.vision
        while start < len(self.tokens):
            stop = start + vision.whole_tiles(self.tokens[start:], chunk)
            before, part = self.tokens[:start], self.tokens[start:stop]
            call = {"input_ids": torch.tensor([part]), "positions": torch.arange(len(part)) + start}
            seen = vision.decoder_inputs(before, part, self.embeddings.__getitem__)
            yield self.feed.examples(len(part)) | call | {k: torch.tensor(seen[k]) for k in seen}
            start = stop

    def tower_inputs(self, context: int) -> tuple[Call, Any]:
        """An example, and its dynamic shapes."""
        arrays = map(torch.from_numpy, next(iter(self.embeddings)).inputs)
        inputs = dict(zip(("pixel_values", "grid"), arrays, strict=False))
        if not (sizing := self.vision.patching and self.vision.steps.sizing):
            return inputs, None
        # The narrowest images pass the processor's bound, since no side rounds down to nothing.
        most = min(sizing.bounds[1] // sizing.step**2 + _NARROWEST, context)
        return inputs, {"pixel_values": {0: Dim.DYNAMIC(max=most)}, "grid": None}


def find_sight(model: Any, recipe: Recipe, context: int, processor: Any, vision: Vision) -> Sight:
    """Raises ExportError with the cause if there is none. `model` is a float32 twin."""
    if not hasattr(model, "get_image_features"):
        raise ExportError("its images do not become embeddings in the places of tokens")
    with quiet(), torch.no_grad(), PagingOut(), as_float32(), attributes_restored(model):
        messages = _messages(vision)
        inputs = trying("its processor fails on a chat", lambda: chat_inputs(processor, messages))
        vision, tokens = _tokens(vision, processor.tokenizer, messages, inputs["input_ids"][0])
        if len(tokens) > context:
            raise ExportError(
                f"a message with an image takes {len(tokens)} tokens, and the context is {context}"
            )
        result = trying("it fails by itself", lambda: model(**inputs, use_cache=False))
        if (features := getattr(result, "image_outputs", None)) is None:
            raise ExportError("its forward does not return its tower's results")
        rows = trying("its tower gives no embeddings", lambda: embeddings_of(features))
        tiles = [t.tile for t in tokens if isinstance(t, ImageToken) and t.place == 0]
        if len(rows) != sum(counts := [tile.tokens for tile in tiles]):
            raise ExportError("its tower does not give one embedding for each image token")
        embeddings = {t: own.numpy() for t, own in zip(tiles, rows.split(counts), strict=True)}
        tower = Tower(model, inputs["pixel_values"].dim(), vision.patching).eval()
        _require_same_embeddings(tower, embeddings)
    width = model.config.get_text_config().hidden_size
    inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
    inputs["mm_encoder_outputs"] = {"image": features}
    sights = [
        Sight(way, tower, ImageFeed.of(way, width, rows.shape[1]), tokens, embeddings, inputs)
        for way in _ways(vision, recipe)
    ]
    gaps = [_gap(model, recipe, sight, result.logits[0, -1]) for sight in sights]
    if not min(gaps) <= TOLERANCE:
        raise ExportError(
            "its logits differ when the tower's embeddings take the image tokens' places, with "
            "plain or three-axis positions, and one-way or two-way attention"
        )
    return sights[gaps.index(min(gaps))]


def _messages(vision: Vision) -> list[dict[str, Any]]:
    """The fewest tiles that show everything, since a real tower takes seconds for each."""
    if patching := vision.patching:
        step = patching.side * patching.merge
        shapes = [(rows * step, columns * step) for rows, columns in _GRIDS]
    else:
        shapes = shapes_by_arrangement(vision)[:2]
        shapes = shapes[1:] if shapes[1:] and shapes[0][0] == shapes[0][1] else shapes[:1]
    images = (Image.fromarray(media.image(row, *shape)) for row, shape in enumerate(shapes))
    parts: list[Any] = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": media.question(0)}]}]


def _tokens(
    vision: Vision, tokenizer: Any, messages: Sequence[Any], expected: torch.Tensor
) -> tuple[Vision, list[int]]:
    """The runtime's tokens for the messages, once they are seen to be the processor's."""
    settings = Settings(2**16, special_tokens=template_variables(tokenizer))
    try:
        codec = Codec(tokenizer_objects(tokenizer), settings, "the file", vision)
        with contextlib.closing(codec):
            tokens = codec.encode_chat(messages)
    except VkpteError as error:
        raise ExportError(f"a chat with an image fails: {error}") from None
    first = expected[: int(expected[0] == tokenizer.bos_token_id and len(expected) > len(tokens))]
    if [*first.tolist(), *map(int, tokens)] != expected.tolist():
        raise ExportError("its processor changes the template's text in a way that is not handled")
    return dataclasses.replace(vision, first_tokens=first.tolist()), first.tolist() + tokens


def _require_same_embeddings(tower: Tower, embeddings: dict[Tile, np.ndarray]) -> None:
    """The tower also sees two different tiles here, which it needs before it can be traced."""
    for tile, expected in list(embeddings.items())[:2]:
        inputs = list(map(torch.from_numpy, tile.inputs))
        got = trying("its tower fails on one tile", lambda: tower(*inputs))["embeddings"]  # noqa: B023
        if not _share(got, torch.from_numpy(expected)) <= TOLERANCE:
            raise ExportError("its tower gives other embeddings for one tile at a time")
    if len(embeddings) == 1:
        trying("its tower fails on one tile", lambda: tower(-inputs[0].flip(-2)))


def _ways(vision: Vision, recipe: Recipe) -> Iterator[Vision]:
    yield vision
    if vision.patching:
        yield dataclasses.replace(vision, three_axes=True)
    elif recipe.pads and not vision.tiling:
        yield dataclasses.replace(vision, two_way=True)


def _gap(model: Any, recipe: Recipe, sight: Sight, expected: torch.Tensor) -> float:
    recipe = dataclasses.replace(sight.feed.within(recipe), rings=False)
    decode = Decode(model, len(sight.tokens), recipe)
    try:
        with quiet(), torch.no_grad(), PagingOut(), attributes_restored(model):
            *_, last = (decode(**call) for call in sight.calls(recipe.chunk))
    except MemoryError:
        raise
    except Exception:  # A model with one axis of positions fails on three.
        return np.inf
    return _share(last["logits"][0], expected)


def _share(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, as a share of the largest value."""
    if got.shape != expected.shape:
        return np.inf
    error = (got - expected).masked_fill(got == expected, 0).nan_to_num(np.inf).abs().max()
    return float(error / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30))
