"""Makes a 16-bit model compute in float32, while its matrices keep their 16 bits."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from vkpte.sources.sharing import sharing_tensors

_NARROW = torch.bfloat16, torch.float16
_BLOCK = 1 << 22  # The most weights that a layer widens at once when it really runs.


class _Widened(nn.Module):
    """Its 16-bit matrices read as float32. The exporter drops the cast, and kernels widen."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return value.float() if torch.is_tensor(value) and value.dtype in _NARROW else value

    @property
    def _stored(self) -> Any:
        return self._parameters["weight"]


class _Linear(_Widened, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return functional.linear(input, self.weight, self.bias)
        blocks = self._stored.split(max(_BLOCK // self.in_features, 1))
        result = torch.cat([functional.linear(input, block.float()) for block in blocks], -1)
        return result if self.bias is None else result + self.bias


class _Embedding(_Widened, nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return functional.embedding(input, self.weight)
        return functional.embedding(input, self._stored).float()


@functools.cache
def _widened(kind: type) -> type:
    """A subclass's own forward comes first, and reaches ours through `super()`."""
    for plain, ours in (nn.Linear, _Linear), (nn.Embedding, _Embedding):
        if issubclass(kind, plain):
            return ours if kind is plain else type(kind.__name__, (kind, ours), {})
    return type(kind.__name__, (_Widened, kind), {"__module__": kind.__module__})


def in_float32(model: nn.Module) -> Any:
    """A twin in evaluation mode, which shares the model's matrices. The model is not changed."""
    twin = sharing_tensors(model).eval()
    for module in twin.modules():
        if type(module) is Conv1D and type(module.weight) is nn.Parameter:
            # GPT-2's linear layer, which holds its weight transposed.
            module.weight = nn.Parameter(module.weight.t(), requires_grad=False)
            module.in_features, module.out_features = module.nx, module.nf
            module.__class__ = nn.Linear
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype in _NARROW:
                setattr(module, name, buffer.float())
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype not in _NARROW:
                continue
            if parameter.dim() < 2 or type(parameter) is not nn.Parameter:
                setattr(module, name, nn.Parameter(parameter.to(torch.float32), False))
            elif not isinstance(module, _Widened):
                kind: type = type(module)
                module.__class__ = _widened(kind)
    return twin
