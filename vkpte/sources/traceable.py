"""Changes two habits of transformers' code that keep a model from tracing at any size."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vulkan_backend.compat.programs import attributes_restored


def _around_forward(model: Any, context: Callable[[], Any]) -> None:
    stack = contextlib.ExitStack()

    def enter(*_: Any) -> None:
        stack.enter_context(context())

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(lambda *_: stack.close(), always_call=True)


class _KeepsSizes(type):
    """Stands in for `int`, but leaves a symbolic size as it is."""

    def __call__(cls, value: Any = 0, *base: Any) -> Any:
        return value if isinstance(value, torch.SymInt) else int(value, *base)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


def keep_sizes_symbolic(model: Any) -> None:
    """Depth Anything, for one, calls `int()` on a size, which would fix it at the example's."""
    code = sys.modules[type(model).__module__]
    stand_in = _KeepsSizes("int", (), {})
    _around_forward(model, lambda: mock.patch.object(code, "int", stand_in, create=True))


class _LastOfEachRow(TorchFunctionMode):
    """Inside, `states[mask, :]` gives only the last chosen state of each row."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        match args:
            case [Tensor(ndim=3) as states, (Tensor(dtype=torch.bool, ndim=2) as mask, slice())]:
                if name == "__getitem__":
                    # A row with none gets the index -1, which a gather refuses.
                    last = torch.where(mask, torch.arange(mask.shape[1]), -1).amax(1)
                    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[
                        :, 0
                    ]
            case [Tensor() as counts] if name == "unique_consecutive":
                return counts[:1]  # Rows need no longer have equal numbers of such tokens.
        return function(*args, **(kwargs or {}))


def read_last_token(model: Any) -> None:
    """For a classifier such as BART's, which reads each text at its last end-of-text token.

    Its code picks those with a boolean mask, which gives a size that depends on the data. The model
    stays as it is if the other way changes its answer.
    """
    end = model.config.eos_token_id
    if not isinstance(end, int):
        return
    word = model.config.vocab_size // 2
    ids = torch.tensor([[word, end, word + 1, end, word], [word + 1, word, end, word, end]])

    with torch.no_grad(), attributes_restored(model):
        expected = model(input_ids=ids).logits
        with _LastOfEachRow():
            is_same = torch.equal(model(input_ids=ids).logits, expected)
    if is_same:
        _around_forward(model, _LastOfEachRow)
