"""The parts of exported programs, modules and fake tensors that torch does not make public."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import NodeSource, NodeSourceAction

NO_MODULE = "_empty_nn_module_stack"
"""How the module path starts for a node that torch adds itself, such as one that reads a size."""


def with_graph(
    program: ExportedProgram,
    module: GraphModule,
    signature: Any,
    state_dict: dict[str, Any],
    constants: dict[str, Any],
) -> ExportedProgram:
    """A new program with this graph and these weights, and all else from `program`."""
    return program._update(module, signature, state_dict=state_dict, constants=constants)


def unchecked_module(program: ExportedProgram) -> torch.nn.Module:
    """The program as a module that also takes the sizes which tracing ruled out."""
    module = program.module(check_guards=False)
    module.validate_inputs = False
    return module


def trace_function(
    function: Callable[..., Any], examples: Sequence[torch.Tensor], rules: Mapping[Any, Any]
) -> GraphModule:
    """The graph of `function` on fake tensors, decomposed by `rules`."""
    return make_fx(function, rules, tracing_mode="fake")(*examples)


def fake_mode_of(example: torch.Tensor) -> Any:
    """A context in which new tensors are fake ones of the same trace as `example`."""
    return example.fake_mode


def meta_of_piece(origin: Node, piece: Node) -> dict[str, Any]:
    """What is known of `piece`, as one of the calls that `origin` is decomposed into."""
    source = NodeSource(origin, "decompose", NodeSourceAction.CREATE)
    own = {"val": piece.meta.get("val"), "tensor_meta": piece.meta.get("tensor_meta")}
    return {**origin.meta, **own, "from_node": [source]}


def masks_taken_as_they_are() -> AbstractContextManager[Any]:
    """`nn.Transformer` compares its mask with a causal one, only to choose a faster kernel."""

    def is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True

    return mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", is_causal)


def replacing_kernel(name: str, function: Callable[..., Any]) -> AbstractContextManager[Any]:
    """What `torch.nn` calls by that name becomes `function`, which gets the original first."""
    return mock.patch.object(
        torch._VF, name, partial(function, getattr(torch._VF, name)), create=True
    )


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def module_identity(module: torch.nn.Module) -> int:
    """The same for a module and for the proxy that tracing may wrap it in."""
    return id(vars(module).get("_parameters"))
