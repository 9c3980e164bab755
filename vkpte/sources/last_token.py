"""Lets a classifier such as BART's trace, which reads each text at its last end-of-text token.

Its code picks those tokens with a boolean mask, which gives a size that depends on the data.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vulkan_backend.compat.programs import attributes_restored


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
    """Changes the model, unless that changes its answer."""
    end, mode = model.config.eos_token_id, _LastOfEachRow()
    if not isinstance(end, int):
        return
    word = model.config.vocab_size // 2
    ids = torch.tensor([[word, end, word + 1, end, word], [word + 1, word, end, word, end]])

    def enter(*_: Any) -> None:
        mode.__enter__()

    def leave(*_: Any) -> None:
        mode.__exit__(None, None, None)

    with torch.no_grad(), attributes_restored(model):
        expected = model(input_ids=ids).logits
        with mode:
            is_same = torch.equal(model(input_ids=ids).logits, expected)
    if is_same:
        model.register_forward_pre_hook(enter)
        model.register_forward_hook(leave, always_call=True)
