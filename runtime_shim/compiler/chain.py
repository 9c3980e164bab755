"""A chain of elementwise functions, which a shader applies without touching memory in between."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from runtime_shim.compiler.tensor import I64, Encoding, Tensor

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


Source = Tensor | Earlier | Register | float


class Link(NamedTuple):
    op: str
    """A case of formulas.glsl."""
    sources: tuple[Source, ...]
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


def with_sources(chain: Chain, change: Callable[[Source], Source]) -> Chain:
    return tuple(Link(link.op, tuple(map(change, link.sources)), *link[2:]) for link in chain)


def in_registers(chain: Chain, numbers: Mapping[Tensor, int]) -> Chain:
    return with_sources(chain, lambda s: Register(numbers[s]) if isinstance(s, Tensor) else s)
