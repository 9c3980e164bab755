"""A method's signature, and the checks and conversions of a caller's inputs."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runtime_shim.player.device_array import DeviceArray
from runtime_shim.size_conditions import SizeConditions
from serialization import InputError, pte
from serialization.dtypes import ScalarType, kind_of
from serialization.errors import first_line
from serialization.extras.metadata import InputDefault, InputInfo, MethodInfo, outer_shape

UNREADABLE = (TypeError, ValueError, RuntimeError, BufferError, OverflowError)
_OVERLAP_WORK = 100_000  # Deciding exactly whether two strided arrays overlap can take very long.


@dataclass(frozen=True, slots=True)
class ValueSpec:
    """An input or an output. For a non-tensor, `shape` is None and `dtype` is a Python type."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None = None
    """The largest shape."""
    min_shape: tuple[int, ...] | None = None
    default: InputDefault | None = field(default=None, hash=False)
    """What an optional input is when it is omitted; None for a required one."""

    def __str__(self) -> str:
        if self.shape is None or self.min_shape is None:
            return self.dtype
        axes = (
            str(high) if low == high else f"{low}..{high}"
            for low, high in zip(self.min_shape, self.shape, strict=True)
        )
        return f"{self.dtype}[{', '.join(axes)}]"


@dataclass(frozen=True, slots=True)
class Signature:
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]


def signature_of(method: pte.PteMethod, info: MethodInfo | None) -> Signature:
    """Names, lower bounds and defaults come from the metadata, where it agrees with the program."""
    inputs = [InputInfo(f"input_{index}") for index in range(len(method.inputs))]
    outputs = [f"output_{index}" for index in range(len(method.outputs))]
    if info and len({item.name for item in info.inputs}) == len(info.inputs) == len(inputs):
        inputs = info.inputs
    if info and len(set(info.outputs)) == len(info.outputs) == len(outputs):
        outputs = info.outputs
    specs: dict[str, ValueSpec] = {}
    for item, index in zip(inputs, method.inputs, strict=True):
        spec = spec_of(item.name, method.values[index], item.min_shape)
        if item.default and _suits(item.default, spec, specs):
            spec = replace(spec, default=item.default)
        specs[item.name] = spec
    return Signature(
        tuple(specs.values()),
        tuple(
            spec_of(name, method.values[index])
            for name, index in zip(outputs, method.outputs, strict=True)
        ),
    )


def joint_signature(signatures: Sequence[Signature]) -> Signature:
    """That of a method with several graphs: the widest of their bounds."""

    def joined(*specs: ValueSpec) -> ValueSpec:
        low = outer_shape(min, [each.min_shape for each in specs])
        high = outer_shape(max, [each.shape for each in specs])
        if low is None or high is None:
            return specs[0]
        default = max((each.default for each in specs), key=_followed_axes)
        return replace(specs[0], shape=tuple(high), min_shape=tuple(low), default=default)

    return Signature(
        tuple(map(joined, *(each.inputs for each in signatures))),
        tuple(map(joined, *(each.outputs for each in signatures))),
    )


def _followed_axes(default: InputDefault | None) -> int:
    return sum(map(bool, default.sizes)) if default else -1


def spec_of(name: str, value: pte.Value, lower: Sequence[int] | None = None) -> ValueSpec:
    if not isinstance(value, pte.PteTensor):
        return ValueSpec(name, "None" if value is None else type(value).__name__)
    shape = value.layout.sizes if value.bounded else (2**31 - 1,) * len(value.layout.sizes)
    if not value.dynamic:
        lower = shape
    elif lower is None or len(lower) != len(shape):
        lower = (0,) * len(shape)
    return ValueSpec(name, value.layout.scalar_type.name, shape, tuple(lower))


def _suits(default: InputDefault, spec: ValueSpec, earlier: Mapping[str, ValueSpec]) -> bool:
    if spec.shape is None or spec.min_shape is None or len(default.sizes) != len(spec.shape):
        return False
    return math.isfinite(default.fill) and all(
        source.input in earlier and 0 <= source.axis < len(earlier[source.input].shape or ())
        if source
        else low == high
        for source, low, high in zip(default.sizes, spec.min_shape, spec.shape, strict=True)
    )


def arrange(
    specs: Sequence[ValueSpec], positional: Sequence[Any], named: Mapping[str, Any], label: str
) -> Sequence[Any]:
    """The arguments in the method's order. An optional one that is omitted or None is filled."""
    if not named and len(positional) == len(specs) and not (specs and specs[-1].default):
        return positional
    names = [spec.name for spec in specs]
    rest = specs[len(positional) :]
    missing = [spec.name for spec in rest if spec.name not in named and not spec.default]
    if unknown := [name for name in named if name not in names]:
        problem = f"has no input {unknown[0]!r}"
    elif twice := [name for name in named if name in names[: len(positional)]]:
        problem = f"got input {twice[0]!r} both by position and by name"
    elif missing or len(positional) > len(names):
        problem = f"got {len(positional) + len(named)} inputs"
    else:
        given = dict(zip(names, positional, strict=False)) | dict(named)
        for spec in specs:
            if spec.default and given.get(spec.name) is None:
                given[spec.name] = _filled(spec, spec.default, given)
        return [given[name] for name in names]
    expected = ", ".join(f"{'optional ' * bool(s.default)}{s.name}: {s}" for s in specs)
    least = sum(not spec.default for spec in specs)
    count = f"{least} to {len(names)}" if least < len(names) else least
    raise InputError(f"{label} {problem}; it takes {count} ({expected})")


def _filled(spec: ValueSpec, default: InputDefault, given: Mapping[str, Any]) -> np.ndarray:
    shape = list(spec.min_shape or ())
    for axis, source in enumerate(default.sizes):
        # If the input that gives this size has no such axis, its own conversion reports that later.
        with contextlib.suppress(IndexError, *UNREADABLE):
            if source:
                value = given[source.input]
                value = value if hasattr(value, "shape") else as_array(value)
                shape[axis] = value.shape[source.axis]
    return np.full(shape, default.fill, ScalarType[spec.dtype].numpy())


class Binder:
    """Checks and converts one method's arguments."""

    def __init__(
        self,
        method: pte.PteMethod,
        signature: Signature,
        label: str,
        conditions: Sequence[str] = (),
    ) -> None:
        self._label = label
        self._specs = specs = signature.inputs
        sizes = {(i, axis) for i, spec in enumerate(specs) for axis in range(len(spec.shape or ()))}
        self._conditions = SizeConditions(conditions, [spec.name for spec in specs], sizes, label)
        self._dtypes = [
            None if spec.shape is None else ScalarType[spec.dtype].numpy() for spec in self._specs
        ]
        # Export writes a plain scalar's value into the graph, and leaves the input unused.
        scalars = {i for i in method.inputs if not isinstance(method.values[i], pte.PteTensor)}
        unused = scalars - _used_values(method) if scalars else scalars
        self._fixed = {
            position: method.values[index]
            for position, index in enumerate(method.inputs)
            if index in unused
        }

    def arrange(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        return arrange(self._specs, positional, named, self._label)

    def convert(self, arguments: Sequence[Any], by_capacity: bool = False) -> list[Any]:
        """Check each argument, and convert it to the method's dtype.

        With `by_capacity`, a dynamic axis may pass its bound if the tensor's element count does
        not, as in ExecuTorch's runtime.
        """
        converted = []
        for position, (spec, dtype) in enumerate(zip(self._specs, self._dtypes, strict=True)):
            try:
                if dtype is None:
                    value = self._scalar(position, spec, arguments[position])
                else:
                    value = _tensor(spec, dtype, arguments[position], by_capacity)
            except _Mismatch as error:
                raise InputError(f"{self._label}: input {spec.name!r} {error}") from None
            converted.append(value)
        self._conditions.check(converted)
        return converted

    def refuse_aliases(self, changed: Sequence[int], arguments: Sequence[Any]) -> None:
        """Refuse an input that the method changes if it shares memory with another input.

        In PyTorch the other input would see the write. Here each is copied, so it would not.
        """
        arrays = {
            position: as_array(value)
            for position, value in enumerate(arguments)
            if self._specs[position].shape is not None and not isinstance(value, DeviceArray)
        }
        for position in arrays.keys() & changed:
            for other, array in arrays.items():
                if other != position and _overlap(arrays[position], array):
                    raise InputError(
                        f"{self._label} changes its input {self._specs[position].name!r}, which "
                        f"shares memory with the input {self._specs[other].name!r}; pass a copy"
                    )

    def _scalar(self, position: int, spec: ValueSpec, value: Any) -> Any:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if spec.dtype == "float" and type(value) is int:
            value = float(value)
        if ("None" if value is None else type(value).__name__) != spec.dtype:
            raise _Mismatch(f"must be {spec.dtype}, not {type(value).__name__}")
        if position in self._fixed and value != self._fixed[position]:
            raise _Mismatch(f"was fixed to {self._fixed[position]!r} at export, but is {value!r}")
        return value


class _Mismatch(Exception):
    """Completes the sentence "input 'x' ..."."""


def _overlap(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _used_values(method: pte.PteMethod) -> set[int]:
    used = set(method.outputs)
    for value in method.values:
        if isinstance(value, pte.References):
            used.update(value.items)
    for step in method.instructions:
        match step:
            case pte.KernelCall(args=args) | pte.DelegateCall(args=args):
                used.update(args)
            case pte.Move(source=index) | pte.JumpFalse(condition=index):
                used.add(index)
    return used


def _tensor(spec: ValueSpec, dtype: np.dtype[Any], value: Any, by_capacity: bool) -> Any:
    try:
        stays = isinstance(value, DeviceArray) and value.dtype == dtype
        array = value if stays else as_array(value)
    except UNREADABLE as error:
        reason = first_line(error)
        raise _Mismatch(f"is a {type(value).__name__} that numpy cannot read: {reason}") from None
    if array.dtype != dtype:
        if array.dtype.kind in "OSU":
            raise _Mismatch(f"must be {spec}, but is a {type(value).__name__} of no numeric type")
        array = _cast(array, dtype, is_literal=isinstance(value, int | list | tuple))
    assert spec.shape is not None and spec.min_shape is not None
    roomy = by_capacity and array.size <= math.prod(spec.shape)
    if array.shape != spec.shape and (
        array.ndim != len(spec.shape)
        or not all(
            low <= size <= high or (roomy and low < high < size)
            for low, size, high in zip(spec.min_shape, array.shape, spec.shape, strict=True)
        )
    ):
        raise _Mismatch(f"has shape {list(array.shape)}, but must be {spec}")
    return array


def as_array(value: Any) -> np.ndarray:
    """A numpy view of the caller's data where one is possible, and a copy otherwise."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if hasattr(value, "requires_grad") and hasattr(value, "detach"):
        # This is a torch tensor. It is recognised by its attributes, to avoid importing torch.
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if str(value.dtype) == "torch.bfloat16":
            return np.asarray(value.view(value.short().dtype)).view(ScalarType.bfloat16.numpy())
        return np.asarray(value.numpy())
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _cast(array: np.ndarray, dtype: np.dtype[Any], *, is_literal: bool) -> np.ndarray:
    """Cast only within a kind, since integers where floats belong are usually a mistake."""
    source, target = kind_of(array.dtype), kind_of(dtype)
    if source != target and not (is_literal and (target == "f" or array.size == 0)):
        raise _Mismatch(f"has dtype {array.dtype.name}, but must be {dtype.name}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        lost = result != array if target == "i" else np.isfinite(array) & ~np.isfinite(result)
    if lost.any():
        raise _Mismatch(f"holds {array[lost][0]}, which its dtype {dtype.name} cannot represent")
    return result
