"""Writes calls that the C++ runtime gets right, and refuses any other."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from serialization.size_arithmetic import INTEGER
from serialization.stock.calls import judge
from serialization.stock.kernels import KERNELS
from serialization.vk.graph import SymInt
from vulkan_backend.emit.builder import describe
from vulkan_backend.ir.constant import Constant
from vulkan_backend.ir.graph import IrCall, IrTensor, Origin, Size, derived
from vulkan_backend.options import Options
from vulkan_backend.stock.storage import needs_texture, oversize, takes_raw

Dim = int | Size


class Refused(Exception):
    """The C++ runtime has no right way to compute a call. The message says why."""


def bound(size: Dim) -> int:
    return size.bound if isinstance(size, Size) else size


class Writer:
    """Collects the calls. A repeated request returns the first result again."""

    def __init__(self, options: Options, resized: bool) -> None:
        self.options, self.resized = options, resized
        self.calls: list[IrCall] = []
        self.origins: tuple[Origin, ...] = ()
        self.result: Any = None
        """The dtype and bounds of the first result of the call that is being rewritten."""
        self.wanted: list[bool] = []
        """Which of that call's results are read."""
        self.checks_weights = True
        self.views: dict[IrTensor, IrTensor] = {}
        """What each reshaped tensor was made from."""
        self._dims: dict[IrTensor, list[Dim]] = {}
        self._known: dict[Hashable, Any] = {}

    @property
    def exact(self) -> bool:
        return self.options.is_guarded

    def write(self, name: str, *args: Any, dims: Sequence[Dim], dtype: torch.dtype) -> IrTensor:
        """A call whose differences from PyTorch, if any, the rule has made harmless."""
        return self.write_many(name, *args, results=[(dims, dtype)])[0]

    def write_many(
        self, name: str, *args: Any, results: Sequence[tuple[Sequence[Dim], torch.dtype]]
    ) -> list[IrTensor]:
        key = (name, _key(args), *(dtype for _, dtype in results))
        if key not in self._known:
            outputs = [self._tensor(*result) for result in results]
            if reason := self._fault(name, args, outputs, strict=False):
                raise Refused(reason)
            self._append(name, args, outputs)
            self._known[key] = outputs
        return list(self._known[key])

    def attempt(
        self, name: str, *args: Any, dims: Sequence[Dim], dtype: torch.dtype
    ) -> IrTensor | None:
        """Write the call if the runtime gets it right as it is; otherwise return None."""
        if self._fault(name, args, [self._tensor(dims, dtype)], strict=self.exact):
            return None
        return self.write(name, *args, dims=dims, dtype=dtype)

    def dims(self, x: IrTensor) -> list[Dim]:
        if x not in self._dims:
            self._dims[x] = [
                self._size("sym_size.int", (x, axis), size) if axis in x.dynamic else size
                for axis, size in enumerate(x.shape)
            ]
        return list(self._dims[x])

    def settle(self, x: IrTensor, dynamic: tuple[int, ...]) -> None:
        """Make the axes of `x` static that are not in `dynamic`, which tracing knows better."""
        if set(x.dynamic) - set(dynamic):
            self._dims[x] = [d if at in dynamic else bound(d) for at, d in enumerate(self.dims(x))]
            x.dynamic = tuple(axis for axis in x.dynamic if axis in dynamic)

    def size(self, name: str, left: Dim, right: Dim) -> Dim:
        """`add`, `sub`, `mul` or `floordiv`."""
        if name == "floordiv" and bound(right) == 0:
            raise Refused("a size is divided by zero")
        value = int(INTEGER[name].compute(bound(left), bound(right)))
        if isinstance(left, int) and isinstance(right, int):
            return value
        neutral = 1 if name in ("mul", "floordiv") else 0
        if right == neutral:
            return left
        if left == neutral and name in ("add", "mul"):
            return right
        return self._size(name, (left, right), value)

    def first_element(self, x: IrTensor) -> Size:
        """The first element of a graph input, as a size that no shape depends on."""
        return self._size("et_vk.select_as_symint.default", (x, 0, 0), 0)

    def product(self, sizes: Iterable[Dim]) -> Dim:
        sizes = list(sizes)
        total: Dim = math.prod(size for size in sizes if isinstance(size, int))
        for size in sizes:
            if isinstance(size, Size):
                total = self.size("mul", total, size)
        return total

    def constant(self, values: Any, dtype: torch.dtype) -> IrTensor:
        data = torch.as_tensor(values, dtype=dtype)
        key = (dtype, data.shape, data.contiguous().numpy().tobytes())
        made = IrTensor(dtype, tuple(data.shape), constant=Constant.of(data))
        return self._known.setdefault(key, made)

    def derive(
        self,
        function: Callable[..., Any],
        x: IrTensor,
        *args: Any,
        dtype: Any,
        shape: Sequence[Any],
    ) -> IrTensor:
        """`function(x, *args)` of a constant, computed when the file is written."""
        made = derived(lambda data: function(data, *args), x, dtype=dtype, shape=tuple(shape))
        return self._known.setdefault((function, x, _key(args)), made)

    def _size(self, name: str, args: Sequence[Any], value: int) -> Size:
        if abs(value) >= 2**31:
            raise Refused("a size does not fit int32")
        key = (name, _key(args))
        if key not in self._known:
            self._known[key] = Size(bound=value)
            self._append(name, args, [self._known[key]])
        return self._known[key]

    def _tensor(self, dims: Sequence[Dim], dtype: torch.dtype) -> IrTensor:
        dynamic = tuple(axis for axis, size in enumerate(dims) if isinstance(size, Size))
        tensor = IrTensor(dtype, tuple(map(bound, dims)), dynamic=dynamic)
        self._dims[tensor] = list(dims)
        return tensor

    def _append(self, name: str, args: Sequence[Any], outputs: list[Any]) -> None:
        named = {str(position): arg for position, arg in enumerate(args)}
        self.calls.append(IrCall(name, named, outputs, self.origins, len(outputs) > 1))

    def _fault(
        self, name: str, args: Sequence[Any], outputs: list[IrTensor], strict: bool
    ) -> str | None:
        texture, problems = needs_texture(name), []

        def placed(arg: Any, slot: str) -> Any:
            if isinstance(arg, list):
                return [placed(item, slot) for item in arg]
            if not isinstance(arg, IrTensor):
                return SymInt() if isinstance(arg, Size) else arg
            raw = takes_raw(name, slot) and arg.constant is not None
            held = IrTensor(arg.dtype, arg.shape, texture=texture and not raw)
            if self.checks_weights or not raw:
                problems.append(oversize(held, self.options))
            return describe(held, 0 if raw else -1)

        slots = KERNELS[name].slots + "T"
        operands = [*args, outputs if len(outputs) > 1 else outputs[0]]
        described = [placed(arg, slot) for arg, slot in zip(operands, slots, strict=True)]
        fault = judge(name, described, self.resized)
        if fault and (fault.stops or strict):
            return f"{name} cannot do it: {fault.reason}"
        return next(filter(None, problems), None)


def _key(arg: Any) -> Hashable:
    if isinstance(arg, list | tuple):
        return tuple(map(_key, arg))
    # Literals are compared as text, because 1 == 1.0 == True.
    return arg if isinstance(arg, IrTensor | Size) else repr(arg)
