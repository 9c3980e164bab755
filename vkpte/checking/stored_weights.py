"""Makes an unchanged model compute with its weights as a file holds them, a few rows at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from serialization.dtypes import ScalarType
from vkpte.files.weight_files import StoredWeight
from vulkan_backend.compat import pytree
from vulkan_backend.quantise.blocks import dequantised_matrix
from vulkan_backend.quantise.convolutions import with_rounded_rows

_CHUNK_ELEMENTS = 1 << 22
# Which argument is the matrix. All but `linear` take it transposed.
_MATRICES = {"linear": 1, "addmm": 2, "mm": 1, "matmul": 1, "__matmul__": 1}
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")
_NARROW = torch.float16, torch.bfloat16
_LOOKS = "__get__", "size", "dim", "data_ptr", "t", "transpose"
# How far rounding can move a weight, as a share of its row's peak: half a step, or for int4 the
# whole step by which its positive side is short.
_STEPS = {"int8": 1 / 254, "int4": 1 / 8}


class Layers(TorchFunctionMode):
    """Inside it, each linear layer, embedding and convolution reads its weights as the file does.

    Args:
        widen: a 16-bit model computes in float32, as a language model's file does.
        rounding: gives the weights that the file holds as integers.
    """

    def __init__(self, widen: bool, rounding: "Rounding | None" = None) -> None:
        super().__init__()
        self._widen, self._rounding = widen, rounding

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if self._rounding and _CONVOLUTION.fullmatch(name) and len(args) > 1:
            groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
            weight = self._rounding.round_kernel(args[1], groups if "transpose" in name else None)
            args = (args[0], weight if self._widen else weight.to(args[1].dtype), *args[2:])
        # The function and the operator take an embedding and its indices in opposite orders.
        at = int(not args[0].is_floating_point()) if name == "embedding" else _MATRICES.get(name)
        if at is None or at >= len(args) or args[at].dim() != 2:
            return _in_float32(name, func, args, kwargs) if self._widen else func(*args, **kwargs)
        weight = args[at]
        rounded = self._rounding.name_of(weight) if self._rounding else None
        if not (rounded or (self._widen and weight.dtype != torch.float32)):
            return func(*args, **kwargs)

        def change(rows: torch.Tensor) -> torch.Tensor:
            values = self._rounding.round(rows, rounded) if self._rounding and rounded else rows
            return values.to(torch.float32 if self._widen else rows.dtype)

        if name == "embedding":
            rows = func(*args, **kwargs)
            return change(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape)
        if name != "linear":
            matrix = change(weight.t()).t()
            return func(*(arg.to(matrix.dtype) for arg in args[:at]), matrix, **kwargs)
        step = max(1, _CHUNK_ELEMENTS // weight.shape[1])
        result = torch.cat([func(args[0], change(rows)) for rows in weight.split(step)], -1)
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return result if bias is None else result + bias


def _in_float32(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """A 16-bit tensor says that it is float32, and is widened for all but views and questions."""
    if name in _LOOKS:
        result = func(*args, **kwargs)
        return torch.float32 if isinstance(result, torch.dtype) and result in _NARROW else result
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype in _NARROW else x, (args, kwargs)
    )
    return func(*args, **kwargs)


class Rounding:
    """Knows which weights a file holds as integers, and the values that those stand for."""

    def __init__(
        self, weights: Mapping[str, Any], stored: Iterable[StoredWeight], kind: str, group_size: int
    ) -> None:
        self._kind, self._group_size = kind, group_size
        stored = list(stored)
        self._codes = [weight.names for weight in stored if is_codes(weight)]
        self._uses = Counter(name for weight in stored for name in weight.names)
        self._quantised = {n: weights[n] for names in self._codes for n in names if n in weights}
        self.seen: set[str] = set()
        self.far_off: str | None = None
        """A weight that moved by more than rounding can explain."""

    @property
    def is_complete(self) -> bool:
        """Whether the run rounded just what the file does.

        It does not if export computed a matrix from several weights, or folded one use of a weight
        before it rounded the others. The file then holds more of it than codes and scales.
        """
        codes = Counter(name for names in self._codes for name in names)
        return all(self.seen.intersection(names) for names in self._codes) and all(
            self._uses[name] <= 2 * codes[name] for name in self.seen
        )

    def name_of(self, weight: torch.Tensor) -> str | None:
        """The name of the quantised weight that this tensor is a view of, or None."""
        names = [name for name, whole in self._quantised.items() if _is_part(weight, whole)]
        self.seen.update(names)
        return names[0] if names else None

    def round_kernel(self, weight: torch.Tensor, transposed_groups: int | None) -> torch.Tensor:
        """A convolution's weight, which is int8 if it is quantised at all."""
        if (name := self.name_of(weight)) is None:
            return weight
        return with_rounded_rows(weight, transposed_groups, lambda r: self.round(r, name, "int8"))

    def round(self, rows: torch.Tensor, name: str, kind: str | None = None) -> torch.Tensor:
        kind = kind or self._kind
        rounded = dequantised_matrix(rows.detach(), kind, self._group_size)
        # The exporter's own code did this, so it is held to a bound that does not depend on it.
        bound = 1.001 * _STEPS[kind] * rows.float().abs().amax(1, keepdim=True)
        if not ((rounded - rows).abs() <= bound + torch.finfo(torch.float32).tiny).all():
            self.far_off = self.far_off or name
        return rounded


def is_codes(weight: StoredWeight) -> bool:
    layout = weight.layout
    return layout is not None and layout.scalar_type in (ScalarType.int8, ScalarType.uint8)


def _is_part(view: torch.Tensor, whole: torch.Tensor) -> bool:
    return bool(0 <= view.data_ptr() - whole.data_ptr() < whole.nbytes)
