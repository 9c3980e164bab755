"""Mutable buffers in the C++ runtime, where each delegate and each method has its own."""

from collections.abc import Hashable, Mapping

from torch.fx import Node

from serialization.errors import ExportError
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature
from vulkan_backend.ir.constant import identity
from vulkan_backend.partition.stages import Stages


def refuse_shared_buffers(
    signatures: Mapping[str, FxSignature], names: Mapping[Hashable, str]
) -> None:
    owners: dict[Hashable, str] = {}
    for method, signature in signatures.items():
        for node, weight in signature.weights.items():
            key = identity(weight.tensor)
            touched = key in names and (node.users or node in signature.updates)
            if touched and owners.setdefault(key, method) != method:
                raise ExportError(
                    f"methods '{owners[key]}' and '{method}' share the mutable buffer "
                    f"'{names[key]}', but the stock runtime would give each its own copy; use "
                    "one method, or pass the state in and out"
                )


def can_prepack(buffer: Node) -> bool:
    return bool(nodes.example(buffer).dim() <= 4)


def stays_in_one_partition(buffer: Node, update: Node | None, stages: Stages) -> bool:
    """Whether one delegate can own the buffer. Otherwise the host holds it and passes it in."""
    if update is None or update.op != "call_function" or not can_prepack(buffer):
        return False
    touching = [update, *buffer.users]
    return all(map(stages.on_gpu, touching)) and len({stages.stage[n] for n in touching}) == 1
