"""The roles of a program's placeholders and outputs, and which weights a caller may replace."""

import difflib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from serialization.errors import InputError
from serialization.operator_table import DEQUANTISE, Trait, has_trait
from vulkan_backend.fx.nodes import operator_name
from vulkan_backend.ir.constant import identity

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)

Replaceable = Sequence[str] | Mapping[str, torch.Tensor]
"""Patterns for the weights' own names, or the weights by the names that they are to have."""

Names = Mapping[Hashable, tuple[str, ...]]
"""A weight's names, by the identity of its tensor. Tied weights have several names."""


@dataclass(frozen=True, eq=False)
class FxWeight:
    """A parameter, a buffer or a lifted tensor."""

    name: str
    tensor: torch.Tensor
    tag: str | None = None
    mutable: bool = False
    replaceable_as: tuple[str, ...] = ()
    """The names by which a caller may replace it at run time."""
    is_table: bool = False
    """Whether only embeddings read it, in any method."""


@dataclass
class FxSignature:
    weights: dict[Node, FxWeight] = field(default_factory=dict)
    updates: dict[Node, Node] = field(default_factory=dict)
    """The placeholder of each mutated buffer, and its new value."""
    outputs: list[Node] = field(default_factory=list)
    """The outputs that are not buffer updates."""


def read_signature(program: ExportedProgram, graph: Graph | None = None) -> FxSignature:
    """The roles of the nodes of the program's own graph, or of `graph`, a copy of it."""
    graph = program.graph if graph is None else graph
    signature, by_name = FxSignature(), {}
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    state_dict, constants = program.state_dict, program.constants
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind in _WEIGHT_KINDS:
            name = str(spec.target)
            tag = (node.meta.get("custom") or {}).get("delegate_constant_tag")
            tensor = state_dict[name] if name in state_dict else constants[name]
            signature.weights[node] = FxWeight(name, tensor, tag)
            by_name[name] = node
    results = graph.output_node().args[0]
    for output, result in zip(program.graph_signature.output_specs, results, strict=True):
        if output.kind in _MUTATIONS:
            signature.updates[by_name[str(output.target)]] = result
        else:
            signature.outputs.append(result)
    return signature


def user_inputs(program: ExportedProgram) -> list[Node]:
    specs = program.graph_signature.input_specs
    pairs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def state_names(signatures: Iterable[FxSignature]) -> dict[Hashable, str]:
    """One name for each buffer that any method mutates, by the identity of its tensor.

    The runtime shares state by name. Methods may reach one buffer by different paths, or
    different buffers by the same path, so the path alone will not do.
    """
    names: dict[Hashable, str] = {}
    for signature in signatures:
        for node in signature.updates:
            weight = signature.weights[node]
            name = weight.name
            if name in names.values():
                name = f"{name}#{len(names)}"
            names.setdefault(identity(weight.tensor), name)
    return names


def embedding_tables(signatures: Iterable[FxSignature]) -> set[Hashable]:
    """The identities of the weights that nothing reads but embeddings."""

    def is_looked_up(node: Node) -> bool:
        names = {user: operator_name(user) for user in node.users if user.op != "output"}
        return len(names) == len(node.users) and all(
            is_looked_up(user)
            if has_trait(name, Trait.CAST) or name == DEQUANTISE
            else name == "aten.embedding.default"
            for user, name in names.items()
        )

    weights = [pair for signature in signatures for pair in signature.weights.items()]
    others = {identity(weight.tensor) for node, weight in weights if not is_looked_up(node)}
    return {identity(weight.tensor) for _, weight in weights} - others


def with_tied_names(
    names: Mapping[str, list[str]], signatures: Iterable[FxSignature]
) -> dict[str, list[str]]:
    """Tracing reads a tied weight by only one of its names. This adds the others."""
    tied: dict[Hashable, list[str]] = {}
    for weight in (w for s in signatures for w in s.weights.values() if w.tensor.numel()):
        tied.setdefault(identity(weight.tensor), []).append(weight.name)
    others = {name: group for group in tied.values() for name in group}
    return {
        key: list(dict.fromkeys([*own, *(each for name in own for each in others.get(name, ()))]))
        for key, own in names.items()
    }


def matching(weights: Iterable[tuple[str, Any]], wanted: Replaceable) -> dict[str, torch.Tensor]:
    """The named weights that the patterns match, and those that are tied to them."""
    if isinstance(wanted, Mapping):
        if not all(isinstance(n, str) and torch.is_tensor(t) for n, t in wanted.items()):
            raise InputError("replaceable must map names to the model's own tensors")
        return dict(wanted)
    if not isinstance(wanted, list | tuple) or not all(isinstance(p, str) for p in wanted):
        raise InputError(f"replaceable is {wanted!r}; give a list of patterns, such as ['head.*']")
    tensors: dict[str, torch.Tensor] = {}
    ambiguous = set()
    for name, tensor in weights if wanted else ():
        if tensor.numel() and identity(tensors.setdefault(name, tensor)) != identity(tensor):
            ambiguous.add(name)
    chosen: set[Hashable] = set()
    for pattern in wanted:
        if not (found := [name for name in tensors if fnmatchcase(name, pattern)]):
            close = difflib.get_close_matches(pattern, tensors, cutoff=0)
            raise InputError(f"replaceable has {pattern!r}, which is no weight; some are {close}")
        for name in ambiguous.intersection(found):
            raise InputError(f"{name!r} is a different weight in two methods; name them in a dict")
        chosen.update(identity(tensors[name]) for name in found)
    return {name: tensor for name, tensor in tensors.items() if identity(tensor) in chosen}


def replaceable_names(
    signatures: Iterable[FxSignature], wanted: Replaceable, states: Collection[Hashable]
) -> Names:
    weights = [(w.name, w.tensor) for each in signatures for w in each.weights.values()]
    chosen, names = matching(weights, wanted), dict[Hashable, tuple[str, ...]]()
    known = {identity(tensor) for _, tensor in weights} if chosen else ()
    for name, tensor in chosen.items():
        if (key := identity(tensor)) not in known:
            raise InputError(f"the replaceable {name!r} is not one of the model's tensors")
        if key in states:
            raise InputError(f"{name!r} cannot be replaceable, because the model writes to it")
        names[key] = (*names.get(key, ()), name)
    return names


def changing_weights(
    programs: Iterable[ExportedProgram], replaceable: Replaceable = ()
) -> set[Hashable]:
    """The identities of the weights that a method writes, or that a caller may replace."""
    signatures = [read_signature(program) for program in programs]
    states = state_names(signatures)
    return {*states, *replaceable_names(signatures, replaceable, states)}
