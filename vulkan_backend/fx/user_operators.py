"""Users' own operators: which of them a file may name, and where each runs."""

from collections.abc import Mapping
from typing import Any

from serialization.errors import InputError
from serialization.pte.host_operators import TORCH_NAMESPACES
from vulkan_backend.compat import schemas
from vulkan_backend.compat.own_operators import overloads_of

_PLACES = "gpu", "cpu"
_PLAIN_TYPES = {"Tensor", "int", "SymInt", "float", "bool", "str", "number"}

places: dict[Any, str] = {}
"""Where each operator that a user has registered runs."""


def register_operator(op: Any, on: str = "gpu") -> None:
    """Let files call one of your own torch operators. They name it, and never carry its code.

    Args:
        op: from `torch.library.custom_op` or `torch.ops`. It needs a fake implementation, returns
            one or more tensors, and changes none.
        on: "gpu" if the runtime will be given a shader for it with `runtime_shim.register_shader`,
            or "cpu" for a numpy function with `runtime_shim.register_function`.
    """
    if on not in _PLACES:
        raise InputError(f"on is {on!r}; use 'gpu' or 'cpu'")
    found = overloads(op, "register_operator")
    for each in found:
        if problem := _problem(each):
            raise InputError(f"{each} cannot be registered: {problem}")
    places.update(dict.fromkeys(found, on))


def overloads(op: Any, user: str) -> list[Any]:
    if not (found := overloads_of(op)):
        raise InputError(f"{user} takes torch operators, such as torch.ops.lib.name, not {op!r}")
    return found


def _problem(op: Any) -> str | None:
    if op.namespace in TORCH_NAMESPACES:
        return "it is one of torch's own; give it in export's decompositions"
    if schemas.written_parameters(op) or schemas.returns_alias(op):
        return "it changes or returns one of its arguments; return new tensors"
    arguments, returns = schemas.types(op)
    if not returns or set(returns) != {"Tensor"}:
        return "it must return a tensor, or a tuple of them"
    for kind in arguments:
        if kind.replace("Optional[", "").replace("List[", "").rstrip("]") not in _PLAIN_TYPES:
            return f"it takes a {kind}; a file can hold tensors, numbers, strings and lists"
    return None


def decomposition_rules(given: Any) -> dict[Any, Any]:
    """The argument `decompositions`, by overload."""
    if not isinstance(given, Mapping | None) or not all(map(callable, (given or {}).values())):
        raise InputError("decompositions must be a dict of functions, by torch operator")
    pairs = (given or {}).items()
    return {op: rule for key, rule in pairs for op in overloads(key, "decompositions")}
