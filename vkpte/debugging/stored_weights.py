"""Gives a model its weights as a file holds them, for the check, the debugger and the benchmarks.

They are read from the file, a few rows at a time, or rounded again where there is no file to read.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from serialization.dtypes import ScalarType
from vkpte.files.stored_matrices import StoredMatrix, closest_rows
from vkpte.files.weight_files import StoredWeight
from vulkan_backend.compat import pytree
from vulkan_backend.ir.constant import identity
from vulkan_backend.ir.paging import page_out
from vulkan_backend.quantise.convolutions import with_rounded_rows
from vulkan_backend.quantise.cost import LayerErrors
from vulkan_backend.quantise.quantiser import GROUP_SIZE, Quantiser
from vulkan_backend.quantise.schemes import is_rounding_of

_CHUNK_ELEMENTS = 1 << 22
# Which argument is the matrix. All but `linear` take it transposed.
_MATRICES = {"linear": 1, "addmm": 2, "mm": 1, "matmul": 1, "__matmul__": 1}
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")
_NARROW = torch.float16, torch.bfloat16
_LOOKS = "__get__", "size", "dim", "data_ptr", "t", "transpose"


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
        rounding = self._rounding
        if rounding and _CONVOLUTION.fullmatch(name) and len(args) > 1:
            groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
            if found := rounding.kernel(args[1], groups if "transpose" in name else None):
                kernel = found[1] if self._widen else found[1].to(args[1].dtype)
                result = self._call(name, func, (args[0], kernel, *args[2:]), kwargs)
                return rounding.compared(found[0], result, self._call(name, func, args, kwargs))
        at = _MATRICES.get(name)
        if name == "embedding":  # The function and the operator take their arguments in two orders.
            at = 0 if args[0].is_floating_point() else 1
        if at is None or at >= len(args) or args[at].dim() != 2:
            return self._call(name, func, args, kwargs)
        weight = args[at]
        matrix = weight if name in ("linear", "embedding") else weight.t()
        dtype = torch.float32 if self._widen else weight.dtype
        if name == "embedding":
            rows = func(*args, **kwargs).to(dtype)
            return rounding.looked_up(matrix, args[1 - at], rows) if rounding else rows
        held = rounding.find(matrix) if rounding else None
        if not held and dtype == weight.dtype:
            return func(*args, **kwargs)
        x, parts = args[at - 1].to(dtype), []
        taken = rounding.layer_input(x) if rounding and held else x
        for rows, start in _chunks(matrix):
            result = torch.nn.functional.linear(x, rows.to(dtype))
            if rounding and held:
                stored = rounding.rows(held, rows, start).to(dtype)
                result = rounding.compared(
                    held[0], torch.nn.functional.linear(taken, stored), result
                )
            parts.append(result)
        result = torch.cat(parts, -1)
        if name == "addmm":
            return kwargs.get("alpha", 1) * result + kwargs.get("beta", 1) * args[0]
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return result if bias is None else result + bias

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        return _in_float32(name, func, args, kwargs) if self._widen else func(*args, **kwargs)


def _chunks(matrix: torch.Tensor) -> Iterator[tuple[torch.Tensor, int]]:
    step = max(1, _CHUNK_ELEMENTS // max(matrix.shape[1], 1))
    for start in range(0, max(len(matrix), 1), step):
        yield matrix[start : start + step], start
        page_out(matrix)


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
        self,
        weights: Mapping[str, Any],
        stored: Sequence[StoredWeight],
        matrices: Sequence[StoredMatrix],
        quantiser: Quantiser,
        calibrated: bool,
    ) -> None:
        self._matrices, self._quantiser, self._calibrated = matrices, quantiser, calibrated
        self._codes = [weight.names for weight in stored if is_codes(weight)]
        # What the file holds of each weight beside its matrices. Other codes have scales too.
        in_matrices = {key for matrix in matrices for key in matrix.keys}
        others = [weight for weight in stored if weight.key not in in_matrices]
        self._spare = Counter(name for weight in others for name in weight.names)
        for weight in filter(is_codes, others):
            self._spare.subtract(weight.names * 2)
        self._quantised = {n: weights[n] for names in self._codes for n in names if n in weights}
        self._found: dict[Hashable, tuple[str, StoredMatrix] | None] = {}
        self._strays: set[str] = set()
        self._moved: str | None = None
        self.seen: set[str] = set()
        self.errors = LayerErrors()
        self.rounds_inputs = False
        """Whether linear layers round their inputs too, as a GPU does if the file allows it."""

    @property
    def kind(self) -> str:
        """The precision of the file's narrowest codes."""
        return "int3" if any(each.bits < 4 for each in self._matrices) else self._quantiser.kind

    @property
    def far_off(self) -> str | None:
        """A weight that moved by more than rounding can explain."""
        return self._moved or min(self._strays - self.seen, default=None)

    @property
    def is_complete(self) -> bool:
        """Whether the run rounded just what the file does.

        It does not if export computed a matrix from several weights, or folded one use of a weight
        before it rounded the others. The file then holds more of it than codes and scales.
        """
        return all(self.seen.intersection(names) for names in self._codes) and all(
            self._spare[name] <= 0 for name in self.seen
        )

    def find(self, matrix: torch.Tensor) -> tuple[str, StoredMatrix] | None:
        """The name of the weight that `matrix` is a view of, and its rows in the file."""
        if (key := identity(matrix)) not in self._found and (names := self._names(matrix)):
            if stored := stored_rows(self._matrices, matrix, names):
                rows = next(_chunks(matrix))[0]
                if not self._is_near(
                    torch.from_numpy(stored.read(0, len(rows))), rows, stored.bits
                ):
                    # Export may have folded this view away, and stored another of the same shape.
                    self._strays.update(names)
                    stored = None
            self.seen.update(names if stored else ())
            self._found[key] = (names[0], stored) if stored else None
        return self._found.get(key)

    def layer_input(self, x: torch.Tensor) -> torch.Tensor:
        return self._quantiser.layer_input(x) if self.rounds_inputs else x

    def rows(self, found: tuple[str, StoredMatrix], rows: torch.Tensor, start: int) -> torch.Tensor:
        name, stored = found
        return self._held(
            name, torch.from_numpy(stored.read(start, start + len(rows))), rows, stored.bits
        )

    def looked_up(
        self, table: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """`rows` are the table's own at those indices."""
        names, flat = self._names(table), rows.reshape(-1, rows.shape[-1])
        if not (names and len(flat)):
            return rows
        if found := self.find(table):
            values, bits = torch.from_numpy(found[1].at(indices.flatten().tolist())), found[1].bits
        elif self._quantiser.stock:
            # C++ has no kernel for some tables, which are then written as other calls.
            values, bits = (
                self._quantiser.dequantised(flat),
                self._quantiser.scheme(*flat.shape).bits,
            )
            self.seen.update(names)
        else:
            return rows
        values = self._held(names[0], values, flat, bits).to(rows.dtype).view(rows.shape)
        return self.compared(names[0], values, rows)

    def kernel(
        self, weight: torch.Tensor, transposed_groups: int | None
    ) -> tuple[str, torch.Tensor] | None:
        """A convolution's weight is rounded here, since a file's scales include its batch norm."""
        if not (names := self._names(weight)):
            return None
        self.seen.update(names)

        def rounded(rows: torch.Tensor) -> torch.Tensor:
            return self._held(names[0], Quantiser("int8").dequantised(rows), rows, 8)

        return names[0], with_rounded_rows(weight, transposed_groups, rounded)

    def compared(self, name: str, result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        self.errors.add(name, result, exact)
        return result

    def _names(self, view: torch.Tensor) -> list[str]:
        return [name for name, whole in self._quantised.items() if _is_part(view, whole)]

    def _held(self, name: str, values: torch.Tensor, rows: torch.Tensor, bits: int) -> torch.Tensor:
        """The exporter made these values, so their bound must not depend on it."""
        if not self._is_near(values, rows, bits):
            self._moved = self._moved or name
        return values

    def _is_near(self, values: torch.Tensor, rows: torch.Tensor, bits: int) -> bool:
        return is_rounding_of(values, rows, bits, self._calibrated)


def is_codes(weight: StoredWeight) -> bool:
    layout = weight.layout
    return layout is not None and layout.scalar_type in (ScalarType.int8, ScalarType.uint8)


def _is_part(view: torch.Tensor, whole: torch.Tensor) -> bool:
    return bool(0 <= view.data_ptr() - whole.data_ptr() < whole.nbytes)


def dequantised(model: Any, kind: str, group_size: int = GROUP_SIZE, target: str = "shim") -> Any:
    """A float32 copy whose layers hold what `quantize=kind` stores."""
    quantiser = Quantiser(kind, group_size, stock=target == "stock")
    twin = copy.deepcopy(model).float()
    layers = (m for m in twin.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding))
    weights: dict[Any, int | None] = {layer.weight: None for layer in layers}
    weights |= {
        layer.weight: layer.groups if layer.transposed else None
        for layer in twin.modules()
        if hasattr(layer, "transposed") and target != "stock"
    }
    for weight, groups in weights.items():
        weight.data = rounded_again(weight.data, quantiser, transposed_groups=groups)
    return twin


def rounded_again(
    weight: torch.Tensor,
    quantiser: Quantiser,
    bits: int | None = None,
    transposed_groups: int | None = None,
) -> torch.Tensor:
    """What export makes of a weight without calibration. A convolution's is always int8."""
    if weight.dim() > 2:
        return with_rounded_rows(weight, transposed_groups, Quantiser("int8").dequantised)
    return quantiser.dequantised(weight, bits)


def stored_rows(
    matrices: Sequence[StoredMatrix], matrix: torch.Tensor, names: Collection[str] | None = None
) -> StoredMatrix | None:
    """The file's rows for `matrix`, which is part of the weight that export recorded as `names`.

    The debugger's model may name its weights otherwise, so without names all are searched.
    """
    own = [each for each in matrices if names is None or not set(names).isdisjoint(each.names)]
    return closest_rows(own, matrix.shape, lambda at: matrix[at].detach().float().numpy())
