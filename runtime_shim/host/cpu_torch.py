"""CPU kernels borrowed from torch. This is the only part of the runtime that imports it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from serialization import UnsupportedError
from serialization.dtypes import ScalarType
from serialization.pte.host_operators import is_tensor_operator


class TorchKernel:
    """One operator. It computes on copies of what it writes, so arrays are never changed."""

    def __init__(self, name: str) -> None:
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        # Outside ATen, an out variant is one of ExecuTorch's C++ kernels. Those need their results
        # sized beforehand, and end the process when a check fails, so the functional one is called.
        self._fills_outs = namespace != "aten" and overload.rpartition("_")[2] == "out"
        if self._fills_outs:
            overload = overload.rpartition("_")[0].lower() or "default"
        try:
            self._operator = getattr(getattr(getattr(torch.ops, namespace), base), overload)
            schema = self._operator._schema
        except (AttributeError, RuntimeError, TypeError, ValueError):
            raise UnsupportedError(
                f"torch {torch.__version__} has no operator {name!r}; "
                "import the library that defines it before running"
            ) from None
        self._arguments = schema.arguments
        self._written = [
            position
            for position, argument in enumerate(self._arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        self._has_out = any(argument.is_out for argument in self._arguments)
        # Operators such as `full_like` take their dtype from `self`, but the file has it only in
        # `out`.
        self._typed_like_out = self._has_out and base.endswith("_like")
        types = ([str(item.type) for item in items] for items in (self._arguments, schema.returns))
        if not (is_tensor_operator(base, *types) and (self._written or schema.returns)):
            raise UnsupportedError(f"{name!r} is not a tensor operator, so a file may not call it")

    def __call__(
        self,
        args: Sequence[int],
        read: Callable[[int], Any],
        empty: Callable[[int], Any],
        write: Callable[[int, Any], None],
    ) -> None:
        """`args` are value indices: the schema's arguments, then the return value."""
        values = [
            _to_torch(empty(index) if argument.is_out else read(index), at in self._written)
            for at, (argument, index) in enumerate(zip(self._arguments, args, strict=False))
        ]
        if self._typed_like_out:
            values[0] = values[0].to(values[-1].dtype)
        pairs = list(zip(self._arguments, values, strict=True))
        with torch.no_grad():
            result = self._operator(
                *(value for argument, value in pairs if not argument.kwarg_only),
                **{argument.name: value for argument, value in pairs if argument.kwarg_only},
            )
        for position in self._written:
            write(args[position], to_numpy(values[position]))
        if self._fills_outs:
            results = result if isinstance(result, tuple) else [result]
            for index, part in zip(args[len(values) : -1], results, strict=True):
                write(index, to_numpy(part))
        elif not self._has_out and result is not None:
            write(args[-1], to_numpy(result))


def _to_torch(value: Any, copy: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_to_torch(item, copy) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    dtype = getattr(torch, value.dtype.name)
    if value.size == 0:
        # Torch may resize an `out` tensor, which it can do only with storage of its own.
        return torch.empty(value.shape, dtype=dtype)
    array = np.require(value, requirements=["C", "W", "A"])
    if array.dtype.isbuiltin != 1:  # From ml_dtypes, which torch does not know.
        array = array.view(f"i{array.itemsize}")
    # Axes of size one may have any stride, and torch refuses a negative one.
    tensor = torch.from_numpy(array.reshape(-1) if array.size > 1 else array.flatten())
    tensor = tensor.view(dtype).view(value.shape)
    return tensor.clone() if copy else tensor


def in_dim_order(array: np.ndarray, order: Sequence[int]) -> Any:
    """A tensor of the same shape, whose axes lie in memory in this order."""
    return _to_torch(array.transpose(order), copy=False).permute(np.argsort(order).tolist())


def to_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [to_numpy(item) for item in value]
    if value is None:
        return None
    dtype = ScalarType[str(value.dtype).removeprefix("torch.")].numpy()
    if dtype.isbuiltin == 1:
        return value.resolve_conj().resolve_neg().numpy()
    return value.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
