"""Launches: the work of a graph as data, which passes rewrite and the encoder turns into bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from runtime_shim.compiler.chain import Chain
from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.tensor import Axis, Tensor

if TYPE_CHECKING:
    from runtime_shim.compiler.planner import Planner

WORKGROUP = 64


class Share(NamedTuple):
    """One of several independent pieces of work in a launch."""

    calls: tuple[int, ...]
    size: int


class Demand(NamedTuple):
    """A launch does nothing unless one of `indices` is in this range, so it may be skipped."""

    indices: Tensor
    start: int
    stop: int


@dataclass(kw_only=True, eq=False)
class Launch:
    """One kernel's work on whole tensors, whatever the device's limits.

    A pass makes a new launch with `replace`, and never changes one.
    """

    operands: Mapping[str, Tensor]
    """By their names in the shader."""
    calls: tuple[int, ...]
    """The positions in the graph's chain of the call that made it, and of those fused into it."""
    checks_halves: bool = False
    """Whether its float16 results stand for float32 ones, and so must not overflow."""
    shares: tuple[Share, ...] = ()

    @property
    def outputs(self) -> Sequence[str]:
        """The operands that it writes."""
        return ("result",)

    def replace(self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, in a tenth of its time."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def split(self, planner: "Planner") -> None:
        """Record the shader launches that do this work within the device's limits."""
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class ShaderLaunch(Launch):
    """A launch that is one dispatch."""

    shader: str
    threads: int
    axes: Sequence[Axis]
    arguments: Mapping[str, Any]
    constants: Mapping[str, int | str]
    """The specialisation constants. Like the arguments, they go by their GLSL names."""
    work: int
    """Roughly, its arithmetic operations."""
    chain: Chain = ()
    workgroup: int = WORKGROUP
    can_fail: bool = False
    demand: Demand | None = None

    @property
    def outputs(self) -> Sequence[str]:
        return manifest()[self.shader].outputs

    def split(self, planner: "Planner") -> None:
        planner.record(self)
