"""A transformers cache over fixed buffers, addressed by a tensor of positions.

transformers' own caches keep their length in Python, which export cannot follow. This one is made
anew in each call, around buffers that become the file's state.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import cache_utils, masking_utils
from transformers.integrations import sdpa_attention

from serialization import ExportError
from vulkan_backend.ir.paging import untouched_zeros

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LayerLayout:
    """What one layer of a model keeps between calls."""

    key: Shape | None = None
    value: Shape | None = None
    """Of one token."""
    window: int | None = None
    """How many tokens it looks back over, its own included."""
    convolutions: dict[int, Shape] = field(default_factory=dict)
    recurrences: dict[int, Shape] = field(default_factory=dict)
    state_count: int = 0
    """How many states of each kind the model numbers, whether or not it uses them."""


class LayerBuffers(nn.Module):
    """With fewer `slots` than the context, the keys and values are a ring."""

    def __init__(self, layout: LayerLayout, slots: int) -> None:
        super().__init__()
        self.layout, self.slots = layout, slots
        shapes = {f"convolution{n}": shape for n, shape in layout.convolutions.items()}
        shapes |= {f"recurrence{n}": shape for n, shape in layout.recurrences.items()}
        for name, token in ("key", layout.key), ("value", layout.value):
            if token:
                shapes[name] = (*token[:-2], slots, token[-1])
        for name, shape in shapes.items():
            self.register_buffer(name, untouched_zeros(shape))


class _Keys(cache_utils.DynamicLayer):
    is_croppable = False

    def attach(self, buffers: LayerBuffers, positions: torch.Tensor, context: int) -> None:
        self._positions, self._slots = positions, buffers.slots
        self._places = positions if buffers.slots == context else positions % buffers.slots
        self.keys, self.values = buffers.key, buffers.value
        self.is_initialized, self.is_sliding = True, buffers.layout.window is not None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys.index_copy_(-2 % keys.dim(), self._places, keys)
        self.values.index_copy_(-2 % keys.dim(), self._places, values)
        return self.keys, self.values

    def get_mask_sizes(self, _: Any) -> tuple[int, int]:
        return self._slots, 0

    def get_seq_length(self) -> torch.Tensor:
        return self._positions[0]


def length_overstated_by(tokens: int) -> contextlib.AbstractContextManager[Any]:
    """Inside, a cache claims to hold more tokens. That shows if a model counts from its length."""
    length = _Keys.get_seq_length
    return mock.patch.object(_Keys, "get_seq_length", lambda layer: length(layer) + tokens)


class _States(cache_utils.LinearAttentionLayer):
    """A text that starts at position 0 starts from zeros, so nothing has to reset the file."""

    def load(self, buffers: LayerBuffers, positions: torch.Tensor) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, buffers.layout.state_count)
        self.cumulative_length_linear = positions[0].clone()
        self.device, self.dtype = positions.device, torch.float32
        self.has_previous_state = dict.fromkeys(range(buffers.layout.state_count), True)
        for states, number, buffer in self._pairs(buffers):
            states[number] = torch.where(positions[0] > 0, buffer, 0)
        for number, shape in buffers.layout.convolutions.items():
            self.is_conv_states_initialized[number], self.conv_kernel_size[number] = True, shape[-1]
        self.is_recurrent_states_initialized |= dict.fromkeys(buffers.layout.recurrences, True)

    def store(self, buffers: LayerBuffers) -> None:
        for states, number, buffer in self._pairs(buffers):
            buffer.copy_(states[number])

    def _pairs(self, buffers: LayerBuffers) -> Iterator[tuple[Any, int, torch.Tensor]]:
        for number in buffers.layout.convolutions:
            yield self.conv_states, number, buffers.get_buffer(f"convolution{number}")
        for number in buffers.layout.recurrences:
            yield self.recurrent_states, number, buffers.get_buffer(f"recurrence{number}")


class _KeysAndStates(_Keys, _States):
    pass


@contextlib.contextmanager
def cache_at(
    layers: Sequence[Any],
    positions: torch.Tensor,
    context: int,
    infinite: bool,
    places: torch.Tensor | None = None,
) -> Iterator[Any]:
    """The cache for one call of the model. Inside, its masks are those of these positions.

    Where a layer has a slot for each position, `places` stand in for the positions.
    """
    places = positions if places is None else places
    made = [
        _layer(each, places if each.slots == context else positions, context) for each in layers
    ]
    with (
        _masks_at(positions, places, context, infinite),
        _ranges_of(positions.shape[0]),
        # Without this, transformers repeats the whole cache for each head of a group.
        mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_, **__: True),
    ):
        yield cache_utils.Cache(layers=made)
    for layer, buffers in zip(made, layers, strict=True):
        if isinstance(layer, _States):
            layer.store(buffers)


def _layer(buffers: LayerBuffers, positions: torch.Tensor, context: int) -> Any:
    layout = buffers.layout
    has_states = bool(layout.convolutions or layout.recurrences)
    if not layout.key and not has_states:
        return cache_utils.DummyLayer()
    layer: Any = (_States if not layout.key else _KeysAndStates if has_states else _Keys)()
    if has_states:
        layer.load(buffers, positions)
    if layout.key:
        layer.attach(buffers, positions, context)
    return layer


@contextlib.contextmanager
def _masks_at(
    positions: torch.Tensor, places: torch.Tensor, context: int, infinite: bool
) -> Iterator[None]:
    """Asks the model's own rule for a mask about the tokens' positions and those of the slots."""

    def visible(kv_length: int, mask_function: Any, attention_mask: Any = None, **_: Any) -> Any:
        if mask_function is masking_utils.bidirectional_mask_function:  # Over an encoder's keys.
            return None if attention_mask is None else attention_mask.bool()[:, None, None]
        held, asking = torch.arange(kv_length), places if kv_length == context else positions
        if kv_length != context:
            held = positions[-1] - (positions[-1] - held) % kv_length
            held = torch.where(held < 0, context, held)  # An empty slot lies in the future.
        zero = torch.zeros(1, 1, 1, 1, dtype=torch.int64)
        mask = mask_function(zero, zero, asking[None, None, :, None], held[None, None, None])
        return torch.as_tensor(mask)

    def added(dtype: torch.dtype = torch.float32, **arguments: Any) -> Any:
        mask, hidden = visible(**arguments), -math.inf if infinite else torch.finfo(dtype).min
        return None if mask is None else torch.where(mask, 0, hidden).to(dtype)

    makers = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    makers["sdpa"], makers["eager"] = visible, added
    try:
        yield
    finally:
        del makers["sdpa"], makers["eager"]


def _ranges_of(count: int) -> contextlib.AbstractContextManager[Any]:
    """Models number their tokens with arange(held, held + count), whose size export cannot see."""
    arange = torch.arange

    def counted(*bounds: Any, **options: Any) -> Any:
        if len(bounds) != 2 or not all(map(torch.is_tensor, bounds)):
            return arange(*bounds, **options)
        if not torch.compiler.is_exporting() and int(bounds[1] - bounds[0]) != count:
            raise ExportError("it makes a range whose size depends on the position")
        return arange(count, **options) + bounds[0]

    return mock.patch.object(torch, "arange", counted)
