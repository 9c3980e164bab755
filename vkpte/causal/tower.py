"""A chat model's vision tower, as a module that export can trace."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ModuleUtilsMixin

from runtime_shim.media.tiles import Patching
from vulkan_backend.compat import pytree
from vulkan_backend.fx.nodes import is_model_code

_Site = tuple[str, int, str]
"""A file, a line, and what is read there."""
_READERS = {"item", "__bool__", "__int__", "__index__"}


def as_float32() -> contextlib.AbstractContextManager[Any]:
    """Inside, a float32 twin does not cast its input to the type of its 16-bit matrices."""
    return mock.patch.object(ModuleUtilsMixin, "dtype", torch.float32)


def embeddings_of(features: Any) -> Tensor:
    """[tokens, width]. Beside a token's embedding lie any that the first layers add to it."""
    planes = [features.pooler_output, *(getattr(features, "deepstack_features", None) or ())]
    rows = ([t.reshape(-1, t.shape[-1]) for t in pytree.tree_leaves(plane)] for plane in planes)
    return torch.cat([torch.cat(each) for each in rows], dim=1)


class Tower(nn.Module):
    """Gives the embeddings of one tile, or of the patches of one image.

    Args:
        rank: how many axes the model's `pixel_values` have.
    """

    def __init__(self, model: Any, rank: int, patching: Patching | None) -> None:
        super().__init__()
        self.model, self.rank, self.patching = model, rank, patching
        self._numbers = _Numbers()

    def forward(self, pixel_values: Tensor, grid: Tensor | None = None) -> dict[str, Tensor]:
        arguments = self.arguments(pixel_values, grid)
        with contextlib.ExitStack() as stack:
            stack.enter_context(as_float32())
            if grid is not None:
                arguments |= stack.enter_context(self._layout(pixel_values.shape[0], grid))
            with self._numbers.for_tokens(pixel_values.shape[0]):
                return {"embeddings": embeddings_of(self.model.get_image_features(**arguments))}

    def arguments(self, pixel_values: Tensor, grid: Tensor | None = None) -> dict[str, Any]:
        """Those of the model's own `get_image_features`."""
        if grid is None or not self.patching:
            return {"pixel_values": pixel_values[(None,) * (self.rank - pixel_values.dim())]}
        patches, side = pixel_values.flatten(0, 1), self.patching.side
        sizes = torch.cat([torch.ones_like(grid[:1]), grid * self.patching.merge])
        return {
            "pixel_values": patches if self.rank == 2 else patches.unflatten(1, (-1, side, side)),
            "image_grid_thw": sizes[None],
        }

    @contextlib.contextmanager
    def _layout(self, tokens: int, grid: Tensor) -> Iterator[dict[str, Tensor]]:
        """The patches' positions and windows, which transformers would find in Python loops."""
        assert self.patching
        merge, token = self.patching.merge, torch.arange(tokens)
        row, column = token // grid[1], token % grid[1]
        inner = torch.cartesian_prod(torch.arange(merge), torch.arange(merge))
        places = torch.stack([row, column], dim=1)[:, None] * merge + inner
        given = {"position_ids": places.flatten(0, 1)}
        if not (window := getattr(self.model.config.vision_config, "window_size", None)):
            yield given
            return
        # Windows come row by row, and those at the lower and the right edge are smaller.
        side = window // (self.patching.side * merge)
        top, left = row // side * side, column // side * side
        height, width = (grid[0] - top).clamp(max=side), (grid[1] - left).clamp(max=side)
        first = top * grid[1] + left * height
        order = (first + (row - top) * width + column - left).argsort()
        starts, stops = (
            (bound[order] * merge**2)[:, None].expand(-1, merge**2).reshape(-1, 1)
            for bound in (first, first + height * width)
        )
        keys = torch.arange(tokens * merge**2)
        whole = torch.arange(2) * grid.prod() * merge**2
        with _Windows(whole, ((keys >= starts) & (keys < stops))[None, None]).of(self.model):
            yield given | {"window_index": order, "cu_window_seqlens": whole}


class _Windows(TorchFunctionMode):
    """A layer that is given `marker` as its windows attends over all patches, under `mask`."""

    def __init__(self, marker: Tensor, mask: Tensor) -> None:
        super().__init__()
        self._marker, self._mask, self._applies = marker, mask, False

    @contextlib.contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        def notice(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            self._applies = arguments.get("cu_seqlens") is self._marker

        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if "cu_seqlens" in inspect.signature(module.forward).parameters:
                    stack.enter_context(module.register_forward_pre_hook(notice, with_kwargs=True))
            stack.enter_context(self)
            yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention and self._applies:
            kwargs = kwargs | {"attn_mask": self._mask}
        return function(*args, **kwargs)


class _Numbers(TorchFunctionMode):
    """Supplies, in tracing, the numbers that a tower's code reads out of tensors.

    Real runs record them by line. One is supplied if it was the same for two different images, or
    the same multiple of their tokens. Any other read fails to trace, as it would have.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[_Site, list[tuple[int, Any]]] = {}
        self._tokens = 0

    def for_tokens(self, tokens: int) -> "_Numbers":
        self._tokens = tokens
        return self

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        match args:
            case [Tensor()] if name in _READERS:
                return self._read(name, lambda: function(*args))
            case [Tensor() as x] if name == "tolist" and x.numel() == 1:
                self._read("item", x.item)  # In tracing, `tolist` calls `item`.
            case [Tensor() as end] if name == "arange":
                return function(self._read(name, end.item), **kwargs)
            case [Tensor() as x, Tensor() as counts] if name == "repeat_interleave":
                if x.dim() == 1 and x.shape[0] == 1:
                    return x.expand(self._read(name, lambda: counts.sum().item()))
            case [Tensor() as x, Tensor(dtype=torch.bool, ndim=1) as kept] if name == "__getitem__":
                if self._read(name, lambda: bool(kept.all())):
                    return x
        return function(*args, **kwargs)

    def _read(self, name: str, read: Callable[[], Any]) -> Any:
        lines = ((f.f_code.co_filename, n) for f, n in traceback.walk_stack(inspect.currentframe()))
        file, line = next(each for each in lines if each[0] != __file__ and is_model_code(each[0]))
        runs = self._seen.setdefault((file, line, name), [])
        if not torch.compiler.is_exporting():
            runs.append((self._tokens, number := read()))
            return number
        if len(runs) > 1:
            tokens, first = runs[0]
            if all(number == first for _, number in runs):
                return first
            if type(first) is int and all(n == first // tokens * count for count, n in runs):
                return first // tokens * self._tokens
        return read()
