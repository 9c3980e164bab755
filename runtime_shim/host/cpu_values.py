"""Where a method's values live on the host, and the buffers that outlive a run.

The host has no arena. Tensors that the file places at one address share a slot, which holds the
array last written to any of them. This matters because ExecuTorch emits no instruction for a static
view, only a second tensor at the first one's address.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from serialization import ByteRange, FormatError, pte
from serialization.dtypes import TensorLayout
from serialization.model import Model

# With ExecuTorch's `share_mutable_buffers`, a buffer has one address in this arena for all methods.
_SHARED_ARENA = 2


class HostData:
    """One program's constants, read when first needed, and its mutable buffers."""

    def __init__(self, model: Model, verify: bool) -> None:
        model.check_shared_buffers()
        self._model = model
        self._verify = verify
        self._constants: dict[Hashable, np.ndarray] = {}
        self.state: dict[Hashable, np.ndarray] = {}

    def constant(self, tensor: pte.PteTensor) -> np.ndarray:
        blob = self._blob(tensor)
        if blob not in self._constants:
            self._constants[blob] = self._read(tensor)
        return shaped(self._constants[blob], tensor.layout)

    def initial(self, tensor: pte.PteTensor) -> np.ndarray:
        if tensor.external or tensor.data:
            return shaped(self._read(tensor), tensor.layout)
        return np.zeros(tensor.layout.sizes, tensor.layout.scalar_type.numpy())

    def release(self) -> None:
        self._constants.clear()
        self.state.clear()

    def _blob(self, tensor: pte.PteTensor) -> ByteRange:
        blob = self._model.data[tensor.name] if tensor.external else tensor.data
        assert blob is not None
        return blob

    def _read(self, tensor: pte.PteTensor) -> np.ndarray:
        blob = self._blob(tensor)
        raw = np.empty(blob.size, np.uint8)
        blob.read_into(raw.data)
        self._model.check_unchanged(blob)
        if self._verify and tensor.external:
            self._model.check(tensor.name, raw.data)
        elif self._verify:
            self._model.check_constants()
        return raw


def shaped(raw: np.ndarray, layout: TensorLayout) -> np.ndarray:
    stored = raw[: layout.nbytes].view(layout.scalar_type.numpy())
    stored = stored.reshape([layout.sizes[axis] for axis in layout.dim_order])
    return stored.transpose(np.argsort(layout.dim_order))


class FrameLayout:
    """What is known of one method's values before it runs."""

    def __init__(self, method: pte.PteMethod) -> None:
        self.values = method.values
        self.slots: list[int] = []
        self.dtypes: dict[int, np.dtype[Any]] = {}
        addresses: dict[tuple[int, int], int] = {}
        for index, value in enumerate(method.values):
            slot = index
            if isinstance(value, pte.PteTensor):
                self.dtypes[index] = value.layout.scalar_type.numpy()
                # An empty tensor takes no room, so its address may be a live tensor's.
                if value.allocation and value.layout.nbytes:
                    slot = addresses.setdefault(value.allocation, index)
            self.slots.append(slot)

        changed = {
            step.args[0]
            for step in method.instructions
            if isinstance(step, pte.KernelCall)
            and step.args
            and method.operators[step.operator].partition(".")[0].endswith("_")
        }
        self.changed_inputs = [at for at, index in enumerate(method.inputs) if index in changed]
        self.state: dict[int, tuple[Hashable, pte.PteTensor]] = {}
        """For each buffer's slot: the key that methods share it by, and its first tensor."""
        changed.difference_update(method.inputs)
        for index, value in enumerate(method.values):
            if isinstance(value, pte.PteTensor) and (index in changed or _is_buffer(value)):
                shared = value.allocation and value.allocation[0] == _SHARED_ARENA
                key = value.name or (value.allocation if shared else (method.name, index))
                self.state.setdefault(self.slots[index], (key, value))


def _is_buffer(tensor: pte.PteTensor) -> bool:
    stored = tensor.external or tensor.data is not None
    if tensor.allocation is None:
        return bool(tensor.name) and not stored
    return bool(tensor.name) or stored or tensor.allocation[0] == _SHARED_ARENA


class Frame:
    """The values of one run."""

    __slots__ = ("_host", "_layout", "written")

    def __init__(self, layout: FrameLayout, host: HostData) -> None:
        self._layout = layout
        self._host = host
        self.written: dict[int, Any] = {}

    def read(self, index: int) -> Any:
        layout = self._layout
        value, slot = layout.values[index], layout.slots[index]
        if isinstance(value, pte.References):
            return [None if item == -1 else self.read(item) for item in value.items]
        if not isinstance(value, pte.PteTensor):
            return self.written.get(slot, value)
        array = self.written.get(slot)
        if array is None:
            array = self._stored(index, value)
        if not value.dynamic and array.shape != value.layout.sizes:
            return array.reshape(value.layout.sizes)
        return array

    def empty(self, index: int) -> Any:
        """An array with the value's dtype and no elements, for a kernel to fill."""
        value = self._layout.values[index]
        if isinstance(value, pte.References):
            return [self.empty(item) for item in value.items]
        return np.empty(0, self._layout.dtypes[index])

    def write(self, index: int, result: Any) -> None:
        layout = self._layout
        value = layout.values[index]
        if isinstance(value, pte.References):
            for item, part in zip(value.items, result, strict=True):
                self.write(item, part)
        elif isinstance(value, pte.PteTensor):
            self.written[layout.slots[index]] = np.asarray(result, layout.dtypes[index])
        elif value is not None:
            self.written[index] = result.item() if isinstance(result, np.ndarray) else result

    def _stored(self, index: int, tensor: pte.PteTensor) -> np.ndarray:
        if buffer := self._layout.state.get(self._layout.slots[index]):
            key, first = buffer
            if key not in self._host.state:
                self._host.state[key] = self._host.initial(first)
            return self._host.state[key]
        if tensor.external or tensor.data:
            return self._host.constant(tensor)
        if math.prod(tensor.layout.sizes) == 0:
            return self._host.initial(tensor)
        raise FormatError(f"value {index} is read before anything writes it; the file is damaged")
