"""Wrap a lowered method's host graph as the ExportedProgram that ExecuTorch emits."""

import math
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as gs
from torch.fx import GraphModule, Node

from serialization.dtypes import ScalarType
from serialization.errors import ExportError
from serialization.limits import MAX_RANK, MAX_TENSOR_BYTES
from vulkan_backend.compat import executorch_api, sizes
from vulkan_backend.compat.programs import fake_mode_of
from vulkan_backend.compat.pytree import tree_structure
from vulkan_backend.emit.named_data import NamedData
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature

_EXTERNAL = "vkpte"


def host_program(
    original: ExportedProgram,
    module: GraphModule,
    signature: FxSignature,
    has_cpu_operators: bool,
    data: NamedData,
) -> ExportedProgram:
    """A program with flat inputs and outputs, and only the weights that CPU operators read."""
    input_specs, state_dict, inputs = [], {}, {}
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    for node, spec in zip(placeholders, original.graph_signature.input_specs, strict=True):
        node.target = node.name
        if isinstance(example := nodes.example(node), torch.Tensor):
            with fake_mode_of(example):
                node.meta["val"] = torch.empty(example.shape, dtype=example.dtype)
        if spec.kind == gs.InputKind.USER_INPUT:
            inputs[spec.arg.name] = node.name
            constant = isinstance(spec.arg, gs.ConstantArgument)
            arg = gs.ConstantArgument(node.name, spec.arg.value) if constant else _argument(node)
            input_specs.append(gs.InputSpec(spec.kind, arg, None))
        elif node.users or node in signature.updates:
            weight = signature.weights[node]
            name = weight.name
            if weight.mutable:
                node.meta["et_init_buffer"] = True
            elif key := data.add_cpu_tensor(weight):
                name, node.meta["constant_tag"] = key, _EXTERNAL
            state_dict[name] = weight.tensor.detach().contiguous()
            input_specs.append(gs.InputSpec(gs.InputKind.BUFFER, _argument(node), name, True))
        else:
            module.graph.erase_node(node)

    output_specs = [
        gs.OutputSpec(
            gs.OutputKind.BUFFER_MUTATION, _argument(update), signature.weights[node].name
        )
        for node, update in signature.updates.items()
    ]
    kinds = (gs.OutputKind.USER_INPUT_MUTATION, gs.OutputKind.USER_OUTPUT)
    specs = [spec for spec in original.graph_signature.output_specs if spec.kind in kinds]
    for spec, result in zip(specs, signature.outputs, strict=True):
        output_specs.append(gs.OutputSpec(spec.kind, _argument(result), inputs.get(spec.target)))

    refuse_unstorable(module)
    module.recompile()
    returned = sum(spec.kind == gs.OutputKind.USER_OUTPUT for spec in specs)
    flat = tree_structure(((0,) * len(inputs), {})), tree_structure((0,) * returned)
    program = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=gs.ExportGraphSignature(input_specs, output_specs),
        state_dict=state_dict,
        range_constraints=original.range_constraints,
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], *flat))],
        verifiers=[executorch_api.HOST_VERIFIER],
    )
    if has_cpu_operators:
        program = executorch_api.to_edge(program)
    for spec in program.graph_signature.output_specs:
        # ExecuTorch writes both kinds back, but returns a mutated input as one more output.
        if spec.kind == gs.OutputKind.USER_INPUT_MUTATION:
            spec.kind = gs.OutputKind.BUFFER_MUTATION
    return program


def _argument(result: Any) -> Any:
    if not isinstance(result, Node):
        return gs.ConstantArgument("", result)
    kinds = {
        torch.SymInt: gs.SymIntArgument,
        torch.SymFloat: gs.SymFloatArgument,
        torch.SymBool: gs.SymBoolArgument,
    }
    return kinds.get(type(nodes.example(result)), gs.TensorArgument)(result.name)


def refuse_unstorable(host: GraphModule) -> None:
    """The tensors that no .pte can hold, on the GPU or off it.

    Raise here, where the node can be named. The file's reader would refuse them too.
    """
    for node in (node for part in nodes.graph_modules(host) for node in part.graph.nodes):
        for value in nodes.leaves(nodes.example(node)):
            if isinstance(value, torch.Tensor) and (problem := _problem(value)):
                given = node.op == "placeholder"
                what = f"'{node.name}'" if given else f"the result of {nodes.origin(node)}"
                raise ExportError(f"a .pte cannot hold {what}: {problem}")


def _problem(tensor: torch.Tensor) -> str | None:
    if (dtype := nodes.dtype_name(tensor.dtype)) not in ScalarType.__members__:
        return f"the format has no {dtype}"
    if tensor.dim() > MAX_RANK:
        return f"it has rank {tensor.dim()}, and the limit is {MAX_RANK}"
    size = math.prod(filter(None, map(sizes.at_largest, tensor.shape))) * tensor.element_size()
    if size <= MAX_TENSOR_BYTES:
        return None
    if any(map(sizes.depends_on_data, tensor.shape)):
        return "its size depends on data; give that an upper bound with torch._check"
    return f"it may take {size} bytes, and the limit is {MAX_TENSOR_BYTES}"
