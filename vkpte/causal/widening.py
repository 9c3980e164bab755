"""Makes a 16-bit model compute in float32, while its matrices keep their 16 bits."""

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # The exporter drops the cast, and the kernel widens each element as it reads it.
        return functional.linear(input, self.weight.float(), self.bias)


class _Embedding(nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(input, self.weight.float())


def compute_in_float32(model: nn.Module) -> None:
    """Changes the model in place. No matrix is copied."""
    for module in model.modules():
        if type(module) is Conv1D and type(module.weight) is nn.Parameter:
            # GPT-2's linear layer, which holds its weight transposed.
            module.weight = nn.Parameter(module.weight.t(), requires_grad=False)
            module.in_features, module.out_features = module.nx, module.nf
            module.__class__ = nn.Linear
        kind = {nn.Linear: _Linear, nn.Embedding: _Embedding}.get(type(module))
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype not in (torch.bfloat16, torch.float16):
                continue
            if kind and name == "weight" and type(parameter) is nn.Parameter:
                module.__class__ = kind
            else:
                setattr(module, name, nn.Parameter(parameter.to(torch.float32), False))
