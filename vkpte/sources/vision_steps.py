"""Describes how a chat model's processor turns an image into tiles and text, as a `Vision`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import transformers
from PIL import Image

from runtime_shim.generation.vision import Vision
from runtime_shim.media.images import ImageSteps
from runtime_shim.media.sizing import Size, Sizing
from runtime_shim.media.tiles import Patching, Tiling
from serialization.errors import ExportError, first_line
from vkpte.sources import image_steps
from vulkan_backend.compat.quiet import quiet

GRID = "image_grid_thw"
_THIN = 5, 53
"""An image that is lower than one token."""
_NARROWEST = 64
"""The aspect ratios up to this are searched for the arrangements that tiles can have."""


def vision_steps(processor: Any, config: Any) -> Vision:
    """Raises ExportError if the processor does something that the record cannot describe."""
    if not processor.chat_template:
        raise ExportError("it has no chat template to place an image in")
    token, placeholder = (
        getattr(config, "image_token_id", None),
        getattr(processor, "image_token", 0),
    )
    if not (isinstance(token, int) and placeholder):
        raise ExportError("no token stands for an image in its prompts")
    try:
        with quiet():
            return _with_texts(processor, _with_pixels(processor, token, str(placeholder)))
    except (ExportError, MemoryError):
        raise
    except Exception as error:  # The processor's own code may raise anything.
        kind = type(processor).__name__
        raise ExportError(f"its {kind} fails on a plain image: {first_line(error)}") from error


def chat_inputs(processor: Any, messages: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What the processor gives the model. A subclass's own method may need its video processor."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    apply = transformers.ProcessorMixin.apply_chat_template
    return dict(apply(processor, list(messages), **options, return_tensors="pt"))


def _process(processor: Any, pixels: np.ndarray, **options: Any) -> Any:
    text, images = [str(processor.image_token)], [[Image.fromarray(pixels)]]
    return processor(text=text, images=images, **options)


def _with_pixels(processor: Any, token: int, placeholder: str) -> Vision:
    kind = type(processor.image_processor).__name__
    settings = image_steps.settings_of(processor.image_processor)
    settings |= getattr(processor, "images_kwargs", {})
    first = _process(processor, image_steps.noise(image_steps.SHAPES[:1])[0], return_tensors="pt")
    if "pixel_values" not in first:
        raise ExportError(f"its {kind} gives no pixel_values")
    is_grid, tile = GRID in first, first["pixel_values"].shape[-3:]
    if not is_grid and (len(tile) != 3 or tile[0] != 3):
        raise ExportError(f"its {kind} gives neither RGB tiles nor a grid of patches")

    def process(pixels: np.ndarray) -> np.ndarray:
        made = _process(processor, pixels, return_tensors="pt")["pixel_values"].float().numpy()
        return np.asarray(
            made.reshape(len(made), -1) if is_grid else made.reshape(-1, *made.shape[-3:])
        )

    def values_of(pixels: np.ndarray) -> np.ndarray:
        made = process(pixels)[0]
        return made.reshape(3, -1)[:, 0] if is_grid else image_steps.middle(made)

    def apply(vision: Vision, pixels: np.ndarray) -> np.ndarray:
        made = np.concatenate([each.inputs[0] for each in vision.cut(pixels)[1]])
        return made.reshape(-1, made.shape[-1]) if is_grid else made

    base = image_steps.colour_steps(kind, values_of)
    ways = _grids(settings, base) if is_grid else _tilings(settings, base, tile[1:])
    candidates = (Vision(steps, token, placeholder, {}, **fields) for steps, fields in ways)
    images = image_steps.noise((*image_steps.SHAPES, *image_steps.MORE_SHAPES, *[_THIN] * is_grid))
    return image_steps.nearest(kind, candidates, apply, images, list(map(process, images)), base)


_Way = tuple[ImageSteps, dict[str, Any]]


def _grids(settings: Mapping[str, Any], base: ImageSteps) -> Iterator[_Way]:
    """Some processors count an image's pixels once for each frame that it is repeated in."""
    names = "patch_size", "merge_size", "temporal_patch_size"
    patching = Patching(*(settings.get(name) or 1 for name in names))
    least, most = (settings["size"].get(name) for name in ("shortest_edge", "longest_edge"))
    rules: Any = ("area", "enlarged-area") if least and most else ()
    for rule, frames in itertools.product(rules, {1, patching.frames}):
        sizing = Sizing(rule, (least // frames, most // frames), patching.side * patching.merge)
        for resample in image_steps.resamplings(settings):
            steps = dataclasses.replace(base, sizing=sizing, resample=resample)
            yield steps, {"patching": patching}


def _tilings(settings: Mapping[str, Any], base: ImageSteps, tile: Size) -> Iterator[_Way]:
    for steps in image_steps.fixed_candidates(settings, base, tile):
        yield steps, {}
    for resample in image_steps.resamplings(settings):
        steps = dataclasses.replace(base, resample=resample)
        if longer := settings["size"].get("longest_edge"):
            steps = dataclasses.replace(steps, sizing=Sizing("longer", (longer, longer), 2))
            yield steps, {"tiling": Tiling("cover", tile[0])}
            yield steps, {"tiling": Tiling("nearest", tile[0], (1, 1))}
        elif all(counts := (settings.get("min_patches", 0), settings.get("max_patches", 0))):
            yield steps, {"tiling": Tiling("nearest", tile[0], counts)}


def shapes_by_arrangement(vision: Vision) -> list[Size]:
    """The size of one image for each arrangement of tiles, from the fewest tiles up."""
    if not (tiling := vision.tiling):
        return [image_steps.SHAPES[0]]
    found: dict[Size, Size] = {}
    sides = range(1, _NARROWEST + 1)
    for scale, height, width in itertools.product((8, tiling.side), sides, sides):
        shape = height * scale, width * scale
        found.setdefault(tiling.arrangement(*vision.steps.resized_size(*shape)), shape)
    return [found[key] for key in sorted(found, key=lambda key: (key[0] * key[1], key))]


def _with_texts(processor: Any, vision: Vision) -> Vision:
    """Adds the text of each arrangement, with a tile's run of image tokens as one."""
    name = processor.tokenizer.convert_ids_to_tokens(vision.token)
    texts: dict[str, str] = {}
    shapes = image_steps.SHAPES if vision.patching else shapes_by_arrangement(vision)
    for shape in shapes:
        pixels = np.zeros((*shape, 3), np.uint8)
        made = _process(processor, pixels, return_text_replacement_offsets=True)
        text = made["text_replacement_offsets"][0][0]["replacement"]
        key, tiles = vision.cut(pixels)
        if not texts and not vision.patching:
            vision = dataclasses.replace(vision, tile_tokens=text.count(name) // len(tiles) or 1)
        run = name * (tiles[0].tokens if vision.patching else vision.tile_tokens)
        short = name.join(between := text.split(run))
        if len(between) - 1 != len(tiles) or name in "".join(between):
            raise ExportError("its processor does not give each tile one run of image tokens")
        if texts.setdefault(key, short) != short:
            raise ExportError("the text that its processor writes for an image depends on its size")
    return dataclasses.replace(vision, texts=texts)
