"""The table from operator names to the functions that plan them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from serialization.vk.operator_names import canonical_name

__all__ = ["OPERATORS", "Operator", "aten", "canonical_name", "operator"]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    """Takes the planner and then the schema's arguments, and returns the result or results."""
    mutates: tuple[int, ...]
    """The arguments that it writes to."""


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, mutates: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            assert name not in OPERATORS, name
            OPERATORS[name] = Operator(function, mutates)
        return function

    return register


def aten(*names: str) -> Callable[[Function], Function]:
    """For ATen operators. A name without an overload means `.default`."""
    return operator(*(f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names))
