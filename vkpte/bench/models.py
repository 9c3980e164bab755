"""The benchmarks' models, each with its inputs."""

import re
from typing import Any

import torch

from serialization import InputError
from vkpte.bench.llama_shapes import is_llama
from vkpte.debugging.nesting import leaves
from vkpte.sources import load_source
from vulkan_backend.frontend.interface import is_optional

# Name to checkpoint and tokens.
PRETRAINED = {
    "resnet-50": ("microsoft/resnet-50", None),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 128),
    "vit": ("google/vit-base-patch16-224", None),
    "distilgpt2": ("distilbert/distilgpt2", 32),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 32),
}


def build(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The model, and its keyword inputs."""
    if match := re.fullmatch(r"mlp(?:-([1-9]\d*)x([1-9]\d*))?", name):
        return _mlp(int(match[1] or 16), int(match[2] or 2048))
    if is_llama(name):
        raise InputError(f"{name} is for `bench memory`; time generation with --language-model")
    checkpoint, length = PRETRAINED.get(name, (name, None))
    source = load_source(checkpoint, length=length)
    if source.inputs is None:
        raise InputError(f"{name}: a benchmark needs an eager model, not a traced program")
    # Without the optional inputs, a file from another exporter takes the same call.
    return source.model, {name: t for name, t in source.inputs.items() if not is_optional(t)}


def _mlp(layers: int, width: int) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(layers):
        linear = torch.nn.Linear(width, width)
        # With the default scale the signal fades, and a wrong early layer would go unseen.
        torch.nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
        model.extend([linear, torch.nn.ReLU()])
    return model.eval().requires_grad_(False), {"input": torch.randn(1, width)}


def flat_outputs(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(result) if leaf is not None]
