"""Refuses at export a CPU call that no file can hold, or that the runtime would refuse."""

from torch.fx import Node

from serialization.errors import ExportError
from serialization.pte.host_operators import OWN_FUNCTIONS, TORCH_NAMESPACES, is_tensor_operator
from vulkan_backend.compat import executorch_api, own_operators, schemas
from vulkan_backend.fx import nodes
from vulkan_backend.fx.user_operators import places
from vulkan_backend.partition.target import Target


def check_cpu_call(node: Node, reason: str, target: Target) -> None:
    """`reason` says why the GPU does not take it."""
    op = nodes.overload(node)
    namespace, base, _ = schemas.name_parts(op)
    call = f"{nodes.operator_name(node)} in {nodes.origin(node)}"
    has_function = places.get(op) == "cpu" or f"{namespace}::{base}" in OWN_FUNCTIONS
    if has_function and not executorch_api.can_emit(op):
        own_operators.define_out_variant(op)
    if target.is_ours and not has_function:
        if op in places:
            raise ExportError(f"{call} is registered for the GPU, but {reason}")
        if namespace not in TORCH_NAMESPACES:
            raise ExportError(
                f"{call} is not one of PyTorch's own operators, so the runtime would refuse it; "
                "give export() its decompositions=, or use vulkan_backend.register_operator"
            )
    if not executorch_api.can_emit(op):
        raise ExportError(
            f"{call} cannot run on the GPU ({reason}), and a .pte cannot call it on the CPU, since "
            "it has no out= variant; give export() its decompositions="
        )
    if target.is_ours and not has_function and not is_tensor_operator(base, *schemas.types(op)):
        raise ExportError(
            f"{call} cannot run on the GPU ({reason}), and the runtime would refuse it on the CPU, "
            "where only plain tensor operators run; give export() its decompositions="
        )
