"""Rules that write each operator as C++ calls, by family. Importing a module registers them."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from serialization.vk.operator_names import full_names

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""A rule takes the writer and the schema's arguments. It returns the result in any dtype, or a
list of results with None for those that it cannot give, or raises `Refused`."""


def rule(names: str) -> Callable[[Function], Function]:
    """`name:A,B` lists overloads. A name without a namespace is ATen's."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(full_names(names), function))
        return function

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
