"""Through the partitioner: a buffer that one method writes, and that another only reads.

ExecuTorch shows the partitioner one method at a time, and to a method that only reads a buffer it
looks like a constant.
"""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from serialization.errors import ExportError
from vulkan_backend.fx.signature import FxSignature, read_signature
from vulkan_backend.ir.constant import identity


@dataclass
class BufferUse:
    """What one method does with its buffers outside its delegates, by the buffers' names."""

    host_writes: list[str] = field(default_factory=list)
    host_reads: list[str] = field(default_factory=list)
    """The buffers that it only reads, and that the host therefore holds as constants."""
    writers_names: dict[str, str] = field(default_factory=dict)
    """The buffers that another method is known to write, each with its name in that method."""


class SeenBuffers:
    """The methods' real buffers. Only `to_edge_transform_and_lower` shows them to a partitioner."""

    def __init__(self) -> None:
        self._tensors: dict[str, weakref.WeakValueDictionary[str, torch.Tensor]] = {}
        self._writes: list[tuple[weakref.ref[torch.Tensor], str]] = []

    def add(self, method_key: str, program: ExportedProgram) -> None:
        signature = read_signature(program)
        own = self._tensors.setdefault(method_key, weakref.WeakValueDictionary())
        for node, weight in signature.weights.items():
            if node in signature.updates:
                self._writes.append((weakref.ref(weight.tensor), weight.name))
            else:
                own[weight.name] = weight.tensor

    def use(
        self, method_key: str, program: ExportedProgram, on_host: Collection[Node]
    ) -> BufferUse:
        """`on_host` are the weights that the host holds or reads, once the method is cut."""
        signature, found = read_signature(program), BufferUse()
        live = ((reference(), name) for reference, name in reversed(self._writes))
        written = {identity(tensor): name for tensor, name in live if tensor is not None}
        real: Mapping[str, torch.Tensor] = self._tensors.get(method_key, {})
        # Unless the real tensors of several methods are known, one name means one buffer.
        by_name = len(self._tensors) < 2
        for node, weight in signature.weights.items():
            if node in signature.updates:
                if node in on_host and by_name:
                    found.host_writes.append(weight.name)
            elif weight.name in real and (name := written.get(identity(real[weight.name]))):
                if node in on_host:
                    raise _read_as_constant(weight.name)
                found.writers_names[weight.name] = name
            elif node in on_host and by_name and weight.name in program.graph_signature.buffers:
                found.host_reads.append(weight.name)
        return found


def written_by_hosts(
    partitions: Sequence[tuple[FxSignature, BufferUse]], owned: Mapping[Hashable, str]
) -> dict[Hashable, str]:
    """The buffers that delegates read while only a host writes them, with their names there.

    `owned` are the buffers that some delegate writes.
    """
    by_name = {name for _, use in partitions for name in use.host_writes}
    found = {}
    for signature, use in partitions:
        for name in by_name.union(owned.values()).intersection(use.host_reads):
            raise _read_as_constant(name)
        for weight in signature.weights.values():
            own = weight.name if weight.name in by_name else None
            if (written := use.writers_names.get(weight.name, own)) is not None:
                found[identity(weight.tensor)] = written
    return {key: name for key, name in found.items() if key not in owned}


def _read_as_constant(name: str) -> ExportError:
    return ExportError(
        f"one method writes the buffer '{name}', and another reads it on the CPU, where ExecuTorch "
        "would store it as a constant; use vulkan_backend.export(), or read a clone() of it"
    )
