"""Rotary embeddings whose frequencies depend on the length of the text: dynamic and LongRoPE.

transformers changes their buffers as it runs. Here the frequencies are a function of a tensor.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class Scaling(NamedTuple):
    module: Any
    layer_type: str | None
    kind: str

    @property
    def plain_length(self) -> int:
        """Up to this many tokens, the frequencies are those that the model starts with."""
        if self.kind == "longrope":
            return int(self._parameters["original_max_position_embeddings"])
        return int(self.module.config.max_position_embeddings)

    @property
    def factor(self) -> float:
        """How many times `max_position_embeddings` a text may be long."""
        return 1.0 if self.kind == "longrope" else float(self._parameters["factor"])

    @property
    def buffer(self) -> str:
        return f"{self.layer_type}_inv_freq" if self.layer_type else "inv_freq"

    @property
    def _parameters(self) -> Any:
        parameters = self.module.config.rope_parameters
        return parameters[self.layer_type] if self.layer_type else parameters

    def frequencies(self, length: torch.Tensor) -> Any:
        def at(tokens: Any) -> Any:
            options = {"seq_len": tokens, "layer_type": self.layer_type}
            return ROPE_INIT_FUNCTIONS[self.kind](self.module.config, **options)[0]

        if self.kind != "longrope":
            return at(length)
        plain = self.plain_length
        return torch.where(length > plain, at(plain + 1), at(plain))


def scalings_of(model: nn.Module) -> list[Scaling]:
    found = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind):
                found.append(Scaling(module, layer_type, kind))
    return found


@contextlib.contextmanager
def scaled_for(model: nn.Module, length: torch.Tensor | None) -> Iterator[None]:
    """Inside, the model has the frequencies for `length` tokens, or with None its plain ones."""
    with contextlib.ExitStack() as stack:
        for scaling in scalings_of(model):
            module, kinds = scaling.module, scaling.module.rope_type
            stack.callback(setattr, module, "rope_type", kinds)
            fixed = kinds | {scaling.layer_type: "default"} if scaling.layer_type else "default"
            module.rope_type = fixed
            # An attribute hides the buffer, which export would take to be changed.
            stack.callback(vars(module).pop, scaling.buffer, None)
            tokens = torch.tensor(1) if length is None else length
            vars(module)[scaling.buffer] = scaling.frequencies(tokens)
        yield
