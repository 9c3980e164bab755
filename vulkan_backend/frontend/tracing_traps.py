"""Ordinary model code that `torch.export` refuses, and how it is made to trace."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from vulkan_backend.compat import pytree
from vulkan_backend.compat.programs import masks_taken_as_they_are


@contextmanager
def without_traps(models: Iterable[Any], examples: Any) -> Iterator[None]:
    """Inside, the plain dataclasses that the models take or return count as tuples with names."""
    with ExitStack() as stack:

        def learn(*values: Any) -> None:
            for leaf in pytree.tree_leaves(values):
                if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                    stack.enter_context(pytree.as_node(type(leaf)))
                    learn(leaf)

        learn(examples)
        for model in models:
            if isinstance(model, torch.nn.Module):
                stack.enter_context(model.register_forward_hook(lambda _, __, out: learn(out)))
        stack.enter_context(masks_taken_as_they_are())
        yield
