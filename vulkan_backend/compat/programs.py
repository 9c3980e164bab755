"""The parts of exported programs, modules and fake tensors that torch does not make public."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import NodeSource, NodeSourceAction

from vulkan_backend.compat.sizes import depends_on_data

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
    """The graph of `function` on fake tensors, decomposed by `rules`.

    It is a trial, so what it assumes of the examples' sizes does not bind the model's own trace.
    """
    shape_env = fake_mode_of(examples[0]).shape_env if examples else None
    with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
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


@contextmanager
def traced_checks() -> Iterator[None]:
    """The model's `torch._check` and `_check_tensor_all` are traced with their messages and layers.

    torch itself keeps only a restatement of the condition, at the place where its number was read.
    """
    check_number, check_tensor = torch._check_with, torch._check_tensor_all_with

    def text(message: Any) -> str:
        try:
            return "" if message is None else str(message())
        except Exception:  # It may format a value that tracing does not have.
            return ""

    def is_from_model() -> bool:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_filename == torch.__file__:
            frame = frame.f_back
        return not frame.f_code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)

    def number(error_type: Any, cond: Any, message: Any) -> None:
        if isinstance(cond, torch.SymBool) and depends_on_data(cond) and is_from_model():
            torch._assert_async(torch.scalar_tensor(cond, dtype=torch.bool), text(message))
        check_number(error_type, cond, message)

    def tensor(error_type: Any, cond: Any, message: Any = None) -> None:
        if torch.is_tensor(cond) and cond.dtype == torch.bool and is_from_model():
            torch._assert_async(cond.all(), text(message))
        else:
            check_tensor(error_type, cond, message)

    with mock.patch.multiple(torch, _check_with=number, _check_tensor_all_with=tensor):
        yield


def replacing_kernel(name: str, function: Callable[..., Any]) -> AbstractContextManager[Any]:
    """What `torch.nn` calls by that name becomes `function`, which gets the original first."""
    return mock.patch.object(
        torch._VF, name, partial(function, getattr(torch._VF, name)), create=True
    )


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def attributes_restored(*models: torch.nn.Module) -> Iterator[None]:
    """Undoes what the models assign to their modules' attributes meanwhile. Tensors are not copied.

    BigBird, for one, swaps its attention layers for good when it first sees a short text.
    """
    saved = []
    for module in {id(each): each for model in models for each in model.modules()}.values():
        # transformers marks a model once it has hooked it, so the mark and the hooks go together.
        hooks = module._forward_hooks, module._forward_hooks_with_kwargs, module._forward_pre_hooks
        tables = vars(module), module._modules, module._buffers, *hooks
        saved += [(table, dict(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, items in saved:
            table.clear()
            table.update(items)


def module_identity(module: torch.nn.Module) -> int:
    """The same for a module and for the proxy that tracing may wrap it in."""
    return id(vars(module).get("_parameters"))
