"""Launches: the work of a graph as data, which passes rewrite and the encoder turns into bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from runtime_shim.compiler.shaders import manifest
from runtime_shim.compiler.tensor import I64, Axis, Tensor
from serialization.plan.packing import Encoding

# The registers of chain.glsl.
INPUTS = 7
_NUMBER = 15

_FAILS_ON_INTEGERS = {"index", "floor_divide", "trunc_divide", "fmod", "remainder"}


class Earlier(NamedTuple):
    """The result of a link. Link -1 is the product or the norm that the chain follows."""

    link: int


class Register(NamedTuple):
    """Where a shader holds one of the chain's tensors."""

    number: int


LinkInput = Tensor | Earlier | Register | float


class Link(NamedTuple):
    op: str
    """A case of formulas.glsl."""
    sources: tuple[LinkInput, ...]
    integer: bool
    """Whether it works on integers."""
    encoding: Encoding
    """What its result is rounded to."""
    call: int

    @property
    def can_fail(self) -> bool:
        return self.encoding == I64 or (self.integer and self.op in _FAILS_ON_INTEGERS)

    @property
    def form(self) -> int:
        """As chain.glsl describes it. Its tensors must be in registers."""
        form = self.integer << 16 | self.encoding << 12 | 0xFFF
        for slot, source in enumerate(self.sources):
            if isinstance(source, Earlier | Register):
                number = INPUTS + source.link if isinstance(source, Earlier) else source.number
                form ^= (number ^ _NUMBER) << 4 * slot
        return form


Chain = tuple[Link, ...]


def tensors_of(chain: Chain) -> list[Tensor]:
    return list(dict.fromkeys(s for link in chain for s in link.sources if isinstance(s, Tensor)))


def with_sources(chain: Chain, change: Callable[[LinkInput], LinkInput]) -> Chain:
    return tuple(Link(link.op, tuple(map(change, link.sources)), *link[2:]) for link in chain)


def in_registers(chain: Chain, numbers: Mapping[Tensor, int]) -> Chain:
    return with_sources(chain, lambda s: Register(numbers[s]) if isinstance(s, Tensor) else s)


if TYPE_CHECKING:
    from runtime_shim.compiler.planner import Planner

WORKGROUP = 64


class Share(NamedTuple):
    """One of several independent pieces of work in a launch."""

    calls: tuple[int, ...]
    size: int


class LaunchDemand(NamedTuple):
    """A launch does nothing unless one of `indices` is in this range, so it may be skipped."""

    indices: Tensor
    start: int
    stop: int


@dataclass(eq=False)
class Repeat:
    """The consecutive launches that share this object are the body of a loop."""

    count: int


@dataclass(kw_only=True, eq=False)
class Launch:
    """One kernel's work on whole tensors, whatever the device's limits.

    A pass makes a new launch with `replace`, and never changes one.
    """

    operands: Mapping[str, Tensor]
    """By their names in the shader."""
    calls: tuple[int, ...]
    """The positions in the graph of the call that made it, and of those fused into it."""
    checks_halves: bool = False
    """Whether its float16 results stand for float32 ones, and so must not overflow."""
    shares: tuple[Share, ...] = ()
    loop: Repeat | None = None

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
    demand: LaunchDemand | None = None

    @property
    def outputs(self) -> Sequence[str]:
        return manifest()[self.shader].outputs

    def split(self, planner: "Planner") -> None:
        planner.record(self)
