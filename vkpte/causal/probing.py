"""Finds how to give a model a cache, by running it on a few tokens.

Nothing here knows an architecture. A recipe is taken only if the cached logits equal those of the
model's own forward without a cache.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import Dim
from transformers import cache_utils

from serialization.errors import ExportError, first_line
from vkpte.causal.cache import LayerLayout, length_overstated_by
from vkpte.causal.methods import CHUNK, Decode, Recipe, cache_argument
from vkpte.sources.paging import PagingOut
from vulkan_backend.compat.quiet import quiet

_TOKENS = 6
# Some masks are right only while the cache is shorter than a window, so it gets its real length.
_SHORTEST, _LONGEST = 8, 8192
TOLERANCE = 1e-3
# The positions of each call. Every way ends with a single step.
_PADDED = [[0, 1, 2], [3, 4, 4, 4], [5]]
_EXACT = [[0, 1, 2], [3, 4], [5]]
_STEPS = [[position] for position in range(_TOKENS)]
_PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


def find_recipe(model: Any, context: int, chunk: int = CHUNK) -> Recipe:
    """Raises ExportError with the cause if there is none. Sets the model's way to attend."""
    with probing(model):
        recipe = _find(model, context, min(chunk, context))
    has_convolutions = any(layer.convolutions for layer in recipe.layers)
    if recipe.chunk > 1 and has_convolutions and _traces_short(model, recipe, context):
        with probing(model):
            return dataclasses.replace(_find(model, context, 1), branches_on_length=True)
    return recipe


@contextlib.contextmanager
def probing(model: Any) -> Iterator[None]:
    with quiet(), torch.no_grad(), PagingOut():
        try:
            yield
        except ExportError as error:
            name = getattr(model, "architecture", type(model).__name__)
            raise ExportError(f"a {name} cannot be given a cache: {error}") from error.__cause__


def _find(model: Any, context: int, chunk: int) -> Recipe:
    cache_argument(model)
    ids, failures, slots = _some_tokens(model), [], _slots(context)
    for attention in ("sdpa", "eager") if _attention(model) == "sdpa" else ("eager",):
        set_attention(model, attention)
        try:
            expected = trying(
                "it fails by itself", lambda: model(input_ids=ids, use_cache=False).logits[0]
            )
            layers = trying("it fails with transformers' cache", lambda: _layouts(model, ids))
        except ExportError as error:
            failures.append(error)
            continue
        for recipe, calls in _candidates(Recipe(layers, chunk)):
            try:
                _compare(Decode(model, slots, recipe), ids, calls, expected)
                if recipe.pads:
                    # A model that counts on from the cache's length puts padding at later
                    # positions. In Llama 4 that matters only thousands of tokens in.
                    with length_overstated_by(context):
                        _compare(Decode(model, slots, recipe), ids, calls[:1], expected)
            except ExportError as error:
                failures.append(error)
                continue
            if attention == "eager":
                with contextlib.suppress(ExportError):
                    infinite = dataclasses.replace(recipe, infinite_masks=True)
                    _compare(Decode(model, slots, infinite), ids, calls, expected)
                    recipe = infinite
            return dataclasses.replace(recipe, rings=_suits_rings(model, recipe, context, ids))
    raise failures[0]


def consecutive(model: Any, recipe: Recipe, context: int) -> Recipe:
    """The recipe with consecutive slots, if the model gives the same logits that way."""
    ids, wanted = _some_tokens(model), dataclasses.replace(recipe, consecutive=True)
    calls = _PADDED if recipe.pads else _EXACT if recipe.chunk > 1 else _STEPS
    with probing(model), contextlib.suppress(ExportError):
        expected = model(input_ids=ids, use_cache=False).logits[0]
        _compare(Decode(model, _slots(context), wanted), ids, calls, expected)
        return wanted
    return recipe


def _some_tokens(model: Any) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    # Special tokens tend to lie at either end.
    return torch.randint(vocabulary // 4, vocabulary // 2 + 1, (1, _TOKENS), generator=random)


def _slots(context: int) -> int:
    return min(max(context, _SHORTEST), _LONGEST)


def _attention(model: Any) -> str:
    return str(model.config.get_text_config(decoder=True)._attn_implementation)


def set_attention(model: Any, attention: str) -> None:
    if _attention(model) != attention:
        model.set_attn_implementation(attention)


def trying(what: str, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except (ExportError, MemoryError):
        raise
    except Exception as error:  # The model's own code may raise anything.
        raise ExportError(f"{what}: {first_line(error)}") from error


def _layouts(model: Any, ids: torch.Tensor) -> tuple[LayerLayout, ...]:
    # An encoder-decoder's configuration may give the encoder's count of layers.
    cache = cache_utils.DynamicCache(
        config=None if model.config.is_encoder_decoder else model.config
    )
    model(input_ids=ids[:, :1], use_cache=True, **{cache_argument(model): cache})
    layouts = tuple(map(_layout, cache.layers))
    if not any(layer.key or layer.convolutions or layer.recurrences for layer in layouts):
        raise ExportError("it stores nothing in the cache that it is given")
    return layouts


def _layout(layer: Any) -> LayerLayout:
    if type(layer) not in _PLAIN_LAYERS:
        raise ExportError(f"its cache has a {type(layer).__name__}, which is not supported")

    def shapes(name: str) -> dict[int, tuple[int, ...]]:
        states = getattr(layer, name, {})
        return {number: tuple(x.shape) for number, x in states.items() if x is not None}

    keys, values = (getattr(layer, name, None) for name in ("keys", "values"))
    return LayerLayout(
        None if keys is None else tuple(keys.shape),
        None if values is None else tuple(values.shape),
        getattr(layer, "sliding_window", None),
        shapes("conv_states"),
        shapes("recurrent_states"),
        getattr(layer, "number_of_states", 0),
    )


def _candidates(recipe: Recipe) -> Iterator[tuple[Recipe, list[list[int]]]]:
    """The fastest first. A scan over several tokens is a Python loop, which cannot be traced."""
    ways = [(dataclasses.replace(recipe, chunk=1, pads=False), _STEPS)]
    if recipe.chunk > 1 and not any(layer.recurrences for layer in recipe.layers):
        ways.insert(0, (dataclasses.replace(recipe, pads=False), _EXACT))
        if not any(layer.convolutions for layer in recipe.layers):
            ways.insert(0, (recipe, _PADDED))
    for way, calls in ways:
        yield way, calls
        yield dataclasses.replace(way, needs_mask=True), calls


def _feed(decode: Decode, ids: torch.Tensor, positions: list[int]) -> Any:
    order = torch.tensor(positions)
    inputs = ids[:, order % ids.shape[1]], order
    return trying("it fails with a cache of fixed size", lambda: decode(*inputs)["logits"][0])


def _compare(decode: Decode, ids: torch.Tensor, calls: list[list[int]], expected: Any) -> None:
    for positions in calls:
        if not _agree(_feed(decode, ids, positions), expected[positions[-1]]):
            raise ExportError("its logits with a cache differ from those without")


def _traces_short(model: Any, recipe: Recipe, context: int) -> bool:
    """A convolution may treat fewer tokens than its kernel apart, and a trace keeps one branch."""
    length = Dim.DYNAMIC(max=recipe.chunk)
    inputs, shapes = (
        (_some_tokens(model)[:, :2].clone(), torch.arange(2)),
        ({1: length}, {0: length}),
    )
    try:
        with quiet(), torch.no_grad():
            program = torch.export.export(
                Decode(model, context, recipe), inputs, dynamic_shapes=shapes
            )
    except Exception:  # The export itself then fails too, and names the layer.
        return False
    return not any(span.upper >= recipe.chunk for span in program.range_constraints.values())


def _agree(got: torch.Tensor, expected: torch.Tensor) -> bool:
    allowed = TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return got.shape == expected.shape and torch.allclose(got, expected, 0, allowed, True)


def _suits_rings(model: Any, recipe: Recipe, context: int, ids: torch.Tensor) -> bool:
    """Whether a ring saves room, and the model neither looks past its windows nor counts slots."""
    windows = [layer.window for layer in recipe.layers if layer.key and layer.window]
    if not windows or min(windows) + recipe.chunk - 1 >= context or recipe.needs_mask:
        return False
    last = max(window for window in windows if window < context)
    ringed = dataclasses.replace(recipe, chunk=1, rings=True)
    whole, ring = (Decode(model, last + 2, each) for each in (recipe, ringed))
    try:
        for decode in whole, ring:
            _feed(decode, ids, [0])
        for buffers in whole.cache:
            if buffers.layout.key and (buffers.layout.window or context) <= last:
                buffers.value[..., 0, :] = 1e4  # What has left the window must have no effect.
        for buffers in ring.cache:
            if buffers.layout.key and buffers.slots < last + 2:
                buffers.key.zero_(), buffers.value.zero_()
        return all(_agree(*(_feed(d, ids, [at]) for d in (ring, whole))) for at in (last, last + 1))
    except ExportError:
        return False
