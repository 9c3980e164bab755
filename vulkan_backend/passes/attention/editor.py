"""Reads a graph, and adds calls to it ahead of the one that is being visited."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from serialization.operator_table import family
from vulkan_backend.fx.reader import evaluator
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Size, map_values

POINTWISE = ("Unary", "Binary", "Comparison and selection")
_MAX_EVALUATED = 1 << 22  # Elements of one step.
_MAX_STEPS = 64
# With a smaller size in these arguments, a call gives a corner of the same result.
_EXTENTS = {
    "aten.arange.start_step": "end",
    "aten.slice_copy.Tensor": "end",
    "aten.expand_copy.default": "size",
    "aten.full.default": "size",
}
_KEEP_CORNERS = (*_EXTENTS, "aten.unsqueeze_copy.default", "aten.permute_copy.default")


class Editor:
    def __init__(self, graph: IrGraph) -> None:
        self._graph = graph
        self._producers = graph.producers()
        self._users = graph.users()
        self._calls: list[IrCall] = []
        self._visited: IrCall | None = None
        self._known: dict[IrTensor, torch.Tensor | None] = {}

    def visit(self) -> Iterator[IrCall]:
        for call in self._graph.calls:
            self._visited = call
            yield call
            self._calls.append(call)
        self._graph.calls = self._calls

    def producer(self, value: Any, *names: str) -> IrCall | None:
        """The call that makes `value`, if it has one of the names or none are given."""
        call = self._producers.get(value) if isinstance(value, IrTensor) else None
        return call if call and (not names or call.name in names) else None

    def users(self, value: IrTensor) -> list[IrCall | None]:
        """The calls that read `value` before the editor changed anything."""
        return self._users[value]

    def add(self, name: str, result: IrTensor, /, **args: Any) -> IrTensor:
        """`name` is an ATen operator with its overload, and `args` are in its schema's order."""
        assert self._visited is not None
        base, overload = name.split(".")
        evaluate = evaluator(f"aten.{name}", getattr(getattr(torch.ops.aten, base), overload))
        call = IrCall(f"aten.{name}", args, [result], self._visited.origins[-1:], False, evaluate)
        self._producers[result] = call
        self._calls.append(call)
        return result

    def pointwise(self, name: str, dtype: torch.dtype, /, **args: Any) -> IrTensor:
        tensors = [arg for arg in args.values() if isinstance(arg, IrTensor)]
        axes = range(-max(len(tensor.shape) for tensor in tensors), 0)
        sizes = [max((size_along(t, axis) for t in tensors), key=_breadth) for axis in axes]
        return self.add(name, tensor_of(dtype, sizes), **args)

    def scalar(self, number: float | Size, dtype: torch.dtype) -> IrTensor:
        unstated = dict.fromkeys(("layout", "device", "pin_memory"))
        result = IrTensor(dtype, ())
        return self.add("scalar_tensor.default", result, s=number, dtype=dtype, **unstated)

    def known(self, value: IrTensor, steps: int = _MAX_STEPS) -> torch.Tensor | None:
        """What `value` holds, if no input decides that.

        It is given for the largest sizes, and only if smaller ones would give a corner of it.
        """
        if value.constant is not None:
            return value.constant.load()
        if value not in self._known:
            call = self.producer(value)
            suits = call and steps and value.numel <= _MAX_EVALUATED and _keeps_corners(call)
            self._known[value] = self._evaluate(call, steps) if call and suits else None
        return self._known[value]

    def _evaluate(self, call: IrCall, steps: int) -> torch.Tensor | None:
        if call.evaluate is None or call.returns_list:
            return None
        sources: dict[Any, Any] = {}
        for source in call.inputs():
            if isinstance(source, Size):
                sources[source] = source.bound
            elif source.numel > _MAX_EVALUATED or (found := self.known(source, steps - 1)) is None:
                return None
            else:
                sources[source] = found
        try:
            result: torch.Tensor = call.evaluate(map_values(call.args, sources.__getitem__))
        except (RuntimeError, IndexError):  # Folding reports it, with the call's place.
            return None
        return result if result.shape == call.output.shape else None

    def number(self, arg: Any) -> float | None:
        """The value of a literal, or of a tensor without axes that no input decides."""
        if isinstance(arg, IrTensor):
            found = None if arg.shape else self.known(arg)
            return None if found is None else float(found)
        return float(arg) if isinstance(arg, int | float) else None


Extent = tuple[int, bool]
"""An axis's largest size, and whether it is dynamic."""
ONE: Extent = 1, False


def size_along(tensor: IrTensor, axis: int) -> Extent:
    """A negative axis may lie before the tensor's first, where it broadcasts."""
    if axis < -len(tensor.shape):
        return ONE
    return tensor.shape[axis], axis % len(tensor.shape) in tensor.dynamic


def sizes_of(tensor: IrTensor) -> list[Extent]:
    return [size_along(tensor, axis) for axis in range(len(tensor.shape))]


def tensor_of(dtype: torch.dtype, sizes: Sequence[Extent]) -> IrTensor:
    dynamic = tuple(axis for axis, (_, varies) in enumerate(sizes) if varies)
    return IrTensor(dtype, tuple(size for size, _ in sizes), dynamic=dynamic)


def _breadth(size: Extent) -> bool:
    return size != ONE


def _keeps_corners(call: IrCall) -> bool:
    if not any(isinstance(source, Size) or source.dynamic for source in call.inputs()):
        return True
    others = [arg for name, arg in call.args.items() if name != _EXTENTS.get(call.name)]
    if any(isinstance(arg, Size) for arg in others) or (call.args.get("start") or 0) < 0:
        return False
    return call.name in _KEEP_CORNERS or family(call.name) in POINTWISE
