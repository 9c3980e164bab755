"""torch's operator objects, and what their schemas say."""

from collections.abc import Mapping
from typing import Any

import torch


def as_overload(target: Any) -> Any:
    """The torch operator that `target` is or that it wraps, as edge operators do; else None."""
    if not isinstance(target, torch._ops.OpOverload):
        target = getattr(target, "_op", None)
    return target if isinstance(target, torch._ops.OpOverload) else None


def is_control_flow(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def name_parts(op: Any) -> tuple[str, str, str]:
    """The namespace, the name and the overload, such as ("aten", "add", "Tensor")."""
    namespace, name = op._schema.name.split("::")
    return namespace, name, op._overloadname


def parameters(op: Any) -> list[Any]:
    """The schema's parameters in order, each a `torch.Argument`."""
    return list(op._schema.arguments)


def types(op: Any) -> tuple[list[str], list[str]]:
    """The types of an operator's parameters and of its results, such as "Optional[Tensor]"."""
    schema = op._schema
    return [str(p.type) for p in schema.arguments], [str(p.type) for p in schema.returns]


def written_parameters(op: Any) -> list[str]:
    """The names of the parameters that the operator changes in place."""
    return [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]


def returns_alias(op: Any) -> bool:
    """Whether a result shares memory with an argument, as that of a view or of `add_` does."""
    return any(result.alias_info for result in op._schema.returns)


def all_decompositions() -> Mapping[Any, Any]:
    """Every decomposition that torch has, including those outside Core ATen's set."""
    return torch._decomp.decomposition_table
