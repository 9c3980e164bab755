"""Loads and runs a transformers model whose checkpoint is larger than memory.

transformers maps the checkpoint's files, so a weight takes memory only once it is read.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vulkan_backend.compat.pytree import tree_leaves
from vulkan_backend.ir.paging import LARGE_BYTES, Spill, copy_paged, page_out, return_freed_memory

_CONVERTED_IN_MEMORY = 64 << 20
_TRIM_BYTES = 64 << 20
_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"


class PagingOut(TorchFunctionMode):
    """While a model runs, a weight stays resident only for the call that reads it."""

    _made = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(args) if isinstance(result, torch.Tensor) else ():
            # A small tensor may be a mask's index under vmap, whose storage cannot be asked for.
            if isinstance(tensor, torch.Tensor) and tensor.numel() * tensor.itemsize >= LARGE_BYTES:
                page_out(tensor)
        self._made += result.nbytes if type(result) is torch.Tensor and not result.is_sparse else 0
        if self._made > _TRIM_BYTES:
            self._made = 0
            return_freed_memory()
        return result


@contextlib.contextmanager
def converting_on_disk(folder: Path | None) -> Iterator[None]:
    """Weights that transformers casts, transposes or stacks as it loads go to temporary files."""
    if folder is None:
        yield
        return
    before = os.environ.get(_ONE_THREAD)
    os.environ[_ONE_THREAD] = "1"  # A mode sees only its own thread.
    try:
        with _Converting(Spill(folder, _CONVERTED_IN_MEMORY)):
            yield
    finally:
        if before is None:
            del os.environ[_ONE_THREAD]
        else:
            os.environ[_ONE_THREAD] = before


class _Converting(TorchFunctionMode):
    def __init__(self, spill: Spill) -> None:
        super().__init__()
        self._spill = spill

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match args:
            case [torch.Tensor() as x] if _is_weight([x]):
                if function is torch.Tensor.contiguous and not (kwargs or x.is_contiguous()):
                    return self._spill.copy(x)
                dtype, place = kwargs.get("dtype") or x.dtype, str(kwargs.get("device") or "cpu")
                if function is torch.Tensor.to and dtype != x.dtype and place == "cpu":
                    return self._spill.copy(x, dtype)
            case [[*parts]] if function in (torch.cat, torch.stack) and kwargs.keys() == {"dim"}:
                if _is_weight(parts):
                    return self._joined(function, parts, kwargs["dim"])
        return function(*args, **kwargs)

    def _joined(self, function: Any, parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        like = function([part.to("meta") for part in parts], dim=dim)
        result = self._spill.empty(like.shape, like.dtype)
        places = (
            result.unbind(dim)
            if function is torch.stack
            else result.split([part.shape[dim] for part in parts], dim)
        )
        for place, part in zip(places, parts, strict=True):
            copy_paged(place, part)
        return result


def _is_weight(parts: Sequence[Any]) -> bool:
    plain = all(type(x) is torch.Tensor and x.is_cpu and not x.requires_grad for x in parts)
    return plain and sum(x.nbytes for x in parts) >= LARGE_BYTES and all(x.numel() for x in parts)
