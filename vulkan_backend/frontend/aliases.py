"""Weights that share memory with other tensors while the model, or `bind()`, writes to them.

One tensor under several names is honoured. A write to part of another tensor is refused.
"""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from serialization.errors import ExportError
from vulkan_backend.compat import programs, schemas
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import FxSignature, FxWeight, read_signature
from vulkan_backend.ir.constant import identity


def refuse_overlaps(methods: Iterable[tuple[str, ExportedProgram]]) -> None:
    written: list[tuple[str, FxWeight]] = []
    used: list[tuple[str, FxWeight]] = []
    for method, program in methods:
        signature = read_signature(program)
        changed = set(_written(program, signature))
        for node, weight in signature.weights.items():
            if node in changed:
                written.append((method, weight))
            if node in changed or node.users:
                used.append((method, weight))
    for (writer, buffer), (reader, other) in itertools.product(written, used):
        if _partly_shared(buffer.tensor, other.tensor):
            raise ExportError(
                f"{writer} writes to '{buffer.name}' {list(buffer.tensor.shape)}, which shares "
                f"memory with '{other.name}' {list(other.tensor.shape)} of {reader}; register the "
                "whole tensor in both places, and take the view inside forward"
            )


def refuse_replaced_views(
    signatures: Iterable[FxSignature], replaceable: Mapping[Hashable, Sequence[str]]
) -> None:
    """`bind()` replaces one tensor, and another view of its memory would keep the old values."""
    weights = [pair for signature in signatures for pair in signature.weights.items()]
    replaced = {
        identity(w.tensor): w.tensor for _, w in weights if identity(w.tensor) in replaceable
    }
    for (key, tensor), (node, other) in itertools.product(replaced.items(), weights):
        if node.users and _partly_shared(tensor, other.tensor):
            raise ExportError(
                f"{replaceable[key][0]!r} {list(tensor.shape)} cannot be replaceable, because "
                f"'{other.name}' {list(other.tensor.shape)} is another view of its memory, which "
                "bind() would leave as it was; keep one tensor, and take the view in forward"
            )


def under_one_name(program: ExportedProgram) -> ExportedProgram:
    """Move all uses of a mutated tensor to one of its names; torch cannot functionalise two."""
    signature = read_signature(program)
    keepers: dict[Hashable, Node] = {}
    for node in _written(program, signature):
        keepers.setdefault(identity(signature.weights[node].tensor), node)
    twins = {
        node: keeper
        for node, weight in signature.weights.items()
        if (keeper := keepers.get(identity(weight.tensor), node)) is not node
        and weight.tensor.numel()
    }
    if not twins or signature.updates:
        return program
    module = nodes.copy_module(program.graph_module)
    copies = dict(zip(program.graph.nodes, module.graph.nodes, strict=True))
    state_dict, constants = dict(program.state_dict), dict(program.constants)
    for twin, keeper in twins.items():
        copies[twin].replace_all_uses_with(copies[keeper])
        weight = signature.weights[twin]
        # The unused name gets a tensor of its own, so that torch no longer sees an alias.
        unread = torch.empty_like(weight.tensor)
        if isinstance(weight.tensor, torch.nn.Parameter):
            unread = torch.nn.Parameter(unread, requires_grad=False)
        (state_dict if weight.name in state_dict else constants)[weight.name] = unread
    module.recompile()
    roles = copy.deepcopy(program.graph_signature)
    for spec in roles.output_specs:
        spec.arg.name = next(
            (k.name for t, k in twins.items() if t.name == spec.arg.name), spec.arg.name
        )
    return programs.with_graph(program, module, roles, state_dict, constants)


def _written(program: ExportedProgram, signature: FxSignature) -> Iterator[Node]:
    """The placeholders of the weights that change, whether the program is functional or not."""
    yield from signature.updates
    for node in program.graph.nodes:
        op = nodes.overload(node)
        for name in schemas.written_parameters(op) if op else ():
            targets = nodes.leaves(nodes.arguments(node)[name])
            bases = (_base(each) for each in targets if isinstance(each, Node))
            yield from (base for base in bases if base in signature.weights)


def _base(node: Node) -> Node:
    while nodes.is_getitem(node) or ((op := nodes.overload(node)) and schemas.returns_alias(op)):
        node = node.all_input_nodes[0]
    return node


def _partly_shared(first: torch.Tensor, second: torch.Tensor) -> bool:
    if type(first.data) is not torch.Tensor or type(second.data) is not torch.Tensor:
        return False
    if first.layout != torch.strided or second.layout != torch.strided:
        return False
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    if max(start, other_start) >= min(end, other_end) or identity(first) == identity(second):
        return False
    return bool(np.shares_memory(_elements(first), _elements(second)))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _elements(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory with its strides, whatever its dtype."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{size}", raw, tensor.storage_offset() * size, strides)
