"""Images in a prompt: the record that describes them, their tokens, and what `decode` is given."""

import base64
import binascii
import hashlib
import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from runtime_shim.media.images import ImageSteps, read_image
from runtime_shim.media.sizing import Size
from runtime_shim.media.tiles import Patching, Tiling
from serialization import InputError
from serialization.io.records import JsonRecord

VISION = "vision.json"
TOWER = "encode_image"
"""(one tile, or an image's patches and their grid) -> its tokens' embeddings [tokens, width]."""
EMBEDDINGS, MASK, OFFSETS, ENDS = "image_embeddings", "image_mask", "position_offsets", "block_ends"
"""The optional inputs of `decode`. Each has a row for each token, and is zero for plain text."""

_Id = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass(frozen=True, eq=False)
class Tile:
    """What one run of the tower reads. An image that is not cut up is one tile."""

    inputs: tuple[np.ndarray, ...]
    grid: Size
    """The rows and columns of its tokens."""
    digest: str

    @classmethod
    def of(cls, grid: Size, *inputs: np.ndarray) -> "Tile":
        return cls(inputs, grid, hashlib.sha256(b"".join(a.tobytes() for a in inputs)).hexdigest())

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class ImageToken(int):
    """The image token's id, in one place of one tile.

    It equals only the same place of the same pixels, so a cache never serves another image.
    """

    tile: Tile
    place: int

    @classmethod
    def of(cls, id: int, tile: Tile, place: int) -> "ImageToken":
        token = cls(id)
        token.tile, token.place = tile, place
        return token

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ImageToken):
            return False
        return self.place == other.place and self.tile.digest == other.tile.digest

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


@dataclass
class Vision(JsonRecord):
    """How a model that sees is given an image."""

    NOUN = f"object {VISION!r}"

    steps: ImageSteps
    token: _Id
    """The id in whose places the decoder takes the tower's embeddings."""
    placeholder: Annotated[str, Meta(min_length=1)]
    """What the chat template writes for an image."""
    texts: dict[str, str]
    """What replaces that, by the tiles' arrangement, such as "2x3". It has one token a tile."""
    tile_tokens: Annotated[int, Meta(gt=0, le=2**16)] = 1
    """How many tokens a tile becomes, unless `patching` decides."""
    tiling: Tiling | None = None
    patching: Patching | None = None
    first_tokens: list[_Id] = field(default_factory=list)
    """What the processor puts before the template's text."""
    two_way: bool = False
    """Whether the tokens of a tile all see each other, so that one call must take them all."""
    three_axes: bool = False
    """Whether a token's rotary position is a time, a row and a column."""

    def validate(self) -> None:
        if patching := self.patching:
            if self.two_way or self.steps.size:
                raise ValueError("its patches go neither with a crop nor with two-way attention")
            sizing = self.steps.sizing
            if (
                not sizing
                or "area" not in sizing.rule
                or sizing.step != patching.side * patching.merge
            ):
                raise ValueError("its images are not resized to whole tokens")

    def cut(self, item: Any) -> tuple[str, list[Tile]]:
        """The key of the image's text, and its tiles."""
        if self.patching:
            grid, patches = self.patching.cut(self.steps.apply(item))
            return "1x1", [Tile.of(grid, patches, np.array(grid, np.int32))]
        if self.tiling:
            (rows, columns), tiles = self.tiling.cut(self.steps.resized(item), self.steps)
        else:
            (rows, columns), tiles = (1, 1), [self.steps.apply(item)]
        return f"{rows}x{columns}", [Tile.of((1, self.tile_tokens), tile[None]) for tile in tiles]

    def prepare(self, images: Sequence[Any], context: int) -> tuple[list[str], list[Tile]]:
        """Each image's text, and all their tiles."""
        texts: list[str] = []
        tiles: list[Tile] = []
        for item in images:
            key, own = self.cut(image := read_image(item))
            name = f"an image of {image.width} by {image.height} pixels"
            if key not in self.texts:
                raise InputError(f"the model has no text for {name}, in {key} tiles; crop it")
            texts.append(self.texts[key])
            tiles += own
            if (count := sum(tile.tokens for tile in tiles)) > context:
                fewer = "smaller" if self.patching else "fewer"
                raise InputError(
                    f"the context is full: with {name}, the images take {count} tokens, and the "
                    f"file holds {context}; give {fewer} images, or export with a larger "
                    "--max-context"
                )
        return texts, tiles

    def expand(self, ids: Sequence[int], tiles: Sequence[Tile]) -> list[int]:
        """The prompt, with each tile's tokens in the place of its one."""
        if (places := ids.count(self.token)) != len(tiles):
            raise InputError(f"the prompt has {places} image tokens for {len(tiles)} tiles")
        expanded, waiting = list(self.first_tokens), iter(tiles)
        for id in ids:
            if id != self.token:
                expanded.append(id)
                continue
            tile = next(waiting)
            expanded += (ImageToken.of(id, tile, place) for place in range(tile.tokens))
        return expanded

    def whole_tiles(self, tokens: Sequence[int], count: int) -> int:
        """The most of the first `count` tokens that a call may take without the others."""
        following = tokens[count] if count < len(tokens) else None
        if self.two_way and isinstance(following, ImageToken):
            return count - following.place
        return count

    def decoder_inputs(
        self, before: Sequence[int], tokens: Sequence[int], embed: Callable[[Tile], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The optional inputs for the `tokens` that follow those `before`."""
        inputs = {OFFSETS: _offsets(before, tokens)} if self.three_axes else {}
        seen = {at: token for at, token in enumerate(tokens) if isinstance(token, ImageToken)}
        if not seen:
            return inputs
        rows = np.stack([embed(token.tile)[token.place] for token in seen.values()])
        inputs[EMBEDDINGS] = np.zeros((len(tokens), rows.shape[1]), np.float32)
        inputs[EMBEDDINGS][list(seen)] = rows
        inputs[MASK] = np.array([at in seen for at in range(len(tokens))], np.int64)
        if self.two_way:
            inputs[ENDS] = np.zeros(len(tokens), np.int64)
            for at, token in seen.items():
                inputs[ENDS][at] = len(before) + at - token.place + token.tile.tokens - 1
        return inputs


def _offsets(before: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
    """What turns each token's position into its time, row and column.

    An image starts at one position on all three axes, and text goes on after its longer side.
    """
    shift, rows = 0, []
    earlier = (t for t in before if isinstance(t, ImageToken) and t.place == t.tile.tokens - 1)
    for token in itertools.chain(earlier, tokens):
        if not isinstance(token, ImageToken):
            rows.append([shift] * 3)
            continue
        tile, place = token.tile, token.place
        rows.append([shift - place + step for step in (0, *divmod(place, tile.grid[1]))])
        if place == tile.tokens - 1:
            shift += max(tile.grid) - tile.tokens
    return np.array(rows[-len(tokens) :], np.int64)


def tiles_in(tokens: Sequence[int]) -> list[tuple[int, int, str]]:
    """Each tile's first position, count of tokens and digest, for a saved conversation."""
    seen = ((at, token) for at, token in enumerate(tokens) if isinstance(token, ImageToken))
    return [(at, token.tile.tokens, token.tile.digest) for at, token in seen if token.place == 0]


def with_tiles(ids: Sequence[int], tiles: Sequence[tuple[int, int, str]]) -> list[int]:
    """The reverse. These tokens have no pixels, and serve only to be compared with a prompt's."""
    tokens = list(ids)
    for first, count, digest in tiles:
        tile, own = Tile((), (1, count), digest), enumerate(ids[first : first + count])
        tokens[first : first + count] = (ImageToken.of(id, tile, place) for place, id in own)
    return tokens


def image_of(part: Mapping[str, Any]) -> Any:
    """What `read_image` takes, from an image part as transformers or OpenAI's clients write it."""
    if part["type"] == "image":
        for key in "image", "path":
            if part.get(key) is not None:
                return part[key]
    url = part.get("url", part.get("image_url"))
    url = url.get("url") if isinstance(url, Mapping) else url
    if not isinstance(url, str):
        raise InputError('an image part holds no image; give {"type": "image", "image": a path}')
    head, _, content = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InputError(f"an image's URL is {url!r:.60}; nothing is fetched, so give a data: URL")
    try:
        return io.BytesIO(base64.b64decode(content, validate=True))
    except (binascii.Error, ValueError) as error:
        raise InputError(f"an image's data: URL is not base64: {error}") from None
