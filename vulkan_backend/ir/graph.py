"""The graph that passes work on: one partition, in single assignment, with no FX in it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from vulkan_backend.ir.constant import Constant


@dataclass(frozen=True)
class Origin:
    """Where a call came from: the FX node, its debug handle, its module and its source line."""

    node: str
    handle: int | None = None
    module: str = ""
    source: str = ""

    def __str__(self) -> str:
        place = f"layer '{self.module}'" if self.module else f"node '{self.node}'"
        return f"{place} ({self.source})" if self.source else place


@dataclass(eq=False)
class IrTensor:
    """`shape` holds upper bounds on the `dynamic` axes. `node` names an FX node of equal value."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    node: str = ""
    dynamic: tuple[int, ...] = ()
    constant: Constant | None = None
    interface: torch.dtype | None = None
    """The dtype that the model has and a caller sees, when it is stored in a narrower one."""
    texture: bool = False
    """ExecuTorch's C++ runtime holds it as a channels-packed texture, and not as a buffer."""
    part_rows: int = 0
    """If not 0, this constant is written as a list of parts with that many rows."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def like(self, dtype: torch.dtype | None = None) -> "IrTensor":
        """A fresh, computed tensor of the same shape."""
        return IrTensor(dtype or self.dtype, self.shape, self.node, self.dynamic)


@dataclass(eq=False)
class Size:
    """An integer that is known only at run time. It is `bound` when all inputs are largest."""

    node: str = ""
    bound: int = 0


Value = IrTensor | Size


@dataclass(eq=False)
class IrCall:
    """`args` maps every schema argument, in order, to a value, a literal or a list of either."""

    name: str
    args: dict[str, Any]
    outputs: list[Any]
    origins: tuple[Origin, ...] = ()
    returns_list: bool = False
    evaluate: Callable[..., Any] | None = None
    """Computes the call from `args` with real tensors in them; None if it may not be folded."""

    @property
    def output(self) -> Any:
        return self.outputs[0]

    def inputs(self) -> Iterator[Value]:
        for arg in self.args.values():
            for item in arg if isinstance(arg, list) else (arg,):
                if isinstance(item, IrTensor | Size):
                    yield item


@dataclass(eq=False)
class IrState:
    """A mutable buffer. Reads of `value` see what it held when the partition started."""

    name: str
    initial: IrTensor
    value: IrTensor
    update: IrTensor | None = None


@dataclass(eq=False)
class IrGraph:
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    calls: list[IrCall] = field(default_factory=list)
    states: list[IrState] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Messages to vkpte's runtime, which are written as string values that no call reads."""

    def results(self) -> list[Value]:
        """The values that outlive the graph."""
        return [*self.outputs, *(state.update for state in self.states if state.update)]

    def producers(self) -> dict[Value, IrCall]:
        return {output: call for call in self.calls for output in call.outputs}

    def users(self) -> dict[Value, list[IrCall | None]]:
        """The calls that read each value; None stands for being one of the results."""
        users: dict[Value, list[IrCall | None]] = defaultdict(list)
        for call in self.calls:
            for value in dict.fromkeys(call.inputs()):
                users[value].append(call)
        for value in self.results():
            users[value].append(None)
        return users

    def substitute(self, replacements: Mapping[Any, Any]) -> None:
        """Read each replacement wherever its key was read."""

        def replace(value: Any) -> Any:
            return replacements.get(value, value)

        for call in self.calls:
            call.args = map_values(call.args, replace)
        self.outputs = [replace(output) for output in self.outputs]
        for state in self.states:
            state.update = replace(state.update)


def map_values(args: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """`args` with `function` applied to each value in it, lists included."""

    def visit(arg: Any) -> Any:
        if isinstance(arg, list):
            return [visit(item) for item in arg]
        return function(arg) if isinstance(arg, IrTensor | Size) else arg

    return {name: visit(arg) for name, arg in args.items()}


def copy_call(source: Any, target: IrTensor) -> IrCall:
    return IrCall("aten.clone.default", {"self": source, "memory_format": None}, [target])


def is_constant(value: Any) -> bool:
    return isinstance(value, IrTensor) and value.constant is not None


def derived(
    function: Callable[..., torch.Tensor],
    *sources: Any,
    dtype: torch.dtype,
    shape: tuple[int, ...],
) -> IrTensor:
    """A constant that is `function` of other constants, computed only when it is needed."""
    constant = Constant.derive(function, [source.constant for source in sources])
    return IrTensor(dtype, shape, constant=constant)
