"""Makes a 16-bit model compute in float32, while its matrices keep their 16 bits."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from serialization.errors import ExportError, first_line


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # The exporter drops the cast, and the kernel widens each element as it reads it.
        return functional.linear(input, self.weight.float(), self.bias)


class _Embedding(nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.embedding(input, self.weight.float())


def in_float32(model: nn.Module) -> Any:
    """A twin in evaluation mode, which shares the model's matrices. The model is not changed."""
    twin = _sharing_tensors(model).eval()
    for module in twin.modules():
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
    return twin


def _sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy of the modules and their configuration."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [v for m in model.modules() for v in vars(m).values() if torch.is_tensor(v)]
    try:
        # deepcopy takes what is in its memo as already copied.
        return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ExportError(
            f"cannot copy the modules of the {type(model).__name__}: {first_line(error)}; "
            "remove the hook or attribute that holds this"
        ) from error
