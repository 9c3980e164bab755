"""Steps in where a model that is being traced takes a Python number out of a tensor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

_READS = aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default

Evaluate = Callable[[Node, Callable[[Node], torch.Tensor | None]], Any]
"""Gives a node's number, or None. Its second argument gives the real tensor of a buffer's node."""


@contextmanager
def known_items(model: torch.nn.Module, evaluate: Evaluate) -> Iterator[None]:
    """`item()` and `bool()` of a tensor give what `evaluate` finds, in place of a new symbol."""
    call, real = proxy_tensor.proxy_call, dict(model.named_buffers())

    def intercepted(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        if op in _READS and (node := _node_of(args[0], mode.tracer)):
            # The model holds fake buffers by now.
            fakes = {name: each for name, each in model.named_buffers() if name in real}
            buffers = {_node_of(fake, mode.tracer): real[name] for name, fake in fakes.items()}
            with mode:  # So that arithmetic on sizes is traced.
                number = evaluate(node, lambda leaf: _real(leaf, buffers, mode.tracer))
                if number is not None:
                    return bool(number) if op is aten.is_nonzero.default else number
        return call(mode, op, pre_dispatch, args, kwargs)

    with mock.patch.object(proxy_tensor, "proxy_call", intercepted):
        yield


def _node_of(tensor: torch.Tensor, tracer: Any) -> Node | None:
    slot = proxy_tensor.get_proxy_slot(tensor, tracer, None)
    return None if slot is None else slot.proxy.node


def _real(leaf: Node, buffers: Mapping[Any, torch.Tensor], tracer: Any) -> torch.Tensor | None:
    if leaf.op == "placeholder":
        return buffers.get(leaf)
    found = getattr(tracer.root, str(leaf.target), None)
    return found if type(found) is torch.Tensor else None


@contextmanager
def untraced() -> Iterator[None]:
    """Operators on real tensors really run, in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
