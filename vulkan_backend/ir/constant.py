"""Constants as recipes: a converted weight exists only while it is hashed or written."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from vulkan_backend.ir.paging import CHUNK_ELEMENTS, chunks

__all__ = ["CHUNK_ELEMENTS", "SMALL_BYTES", "Constant", "chunks", "identity"]

SMALL_BYTES = 1 << 16
"""A constant up to this size may be kept in memory, duplicated, or made from nothing."""


@dataclass(eq=False)
class Constant:
    """The result of `function` on `sources`. A model's own tensor has none, and is never copied."""

    function: Callable[..., torch.Tensor]
    sources: tuple["Constant", ...] = ()
    names: tuple[str, ...] = ()
    """The parameters and buffers that it is made from."""
    tag: str | None = None
    """ExecuTorch's `delegate_constant_tag`: the .ptd file that it belongs in."""
    depth: int = 0
    tensor: torch.Tensor | None = None
    """Its value, if it is no recipe."""

    @classmethod
    def of(
        cls, tensor: torch.Tensor, names: tuple[str, ...] = (), tag: str | None = None
    ) -> "Constant":
        return cls(tensor.detach, (), names, tag, tensor=tensor)

    @classmethod
    def derive(
        cls, function: Callable[..., torch.Tensor], sources: Sequence["Constant"]
    ) -> "Constant":
        names = tuple(dict.fromkeys(name for source in sources for name in source.names))
        tag = next((source.tag for source in sources if source.tag), None)
        depth = 1 + max((source.depth for source in sources), default=0)
        return cls(function, tuple(sources), names, tag, depth)

    def load(self, known: dict["Constant", torch.Tensor] | None = None) -> torch.Tensor:
        known = {} if known is None else known
        if self not in known:
            known[self] = self.function(*(source.load(known) for source in self.sources))
        return known[self]

    def holds(self, value: torch.Tensor) -> bool:
        """Whether a value views memory that this keeps alive, so that its identity lasts."""
        if self.tensor is None:
            return any(source.holds(value) for source in self.sources)
        own, other = (each.untyped_storage().data_ptr() for each in (self.tensor, value))
        return bool(own == other)


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors that are the same elements in memory, such as tied weights."""
    return (tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride())
