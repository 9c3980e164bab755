"""Export a model with three operators of its own: one decomposed, one shader, one numpy function.

vkpte compile-shader examples/operators/snake.comp -o snake.shader
python examples/operators/export_model.py
python examples/operators/run_model.py
"""

import numpy as np
import torch
from torch import Tensor

import vulkan_backend


@torch.library.custom_op("example::centre", mutates_args=())
def centre(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy() - x.numpy().mean(-1, keepdims=True))


@torch.library.custom_op("example::snake", mutates_args=())
def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + (alpha[:, None] * x).sin() ** 2 / alpha[:, None]


@torch.library.custom_op("example::percentile", mutates_args=())
def percentile(x: Tensor, share: float) -> Tensor:
    return x.quantile(share, dim=-1)


# Tracing needs to know each result's shape.
centre.register_fake(torch.empty_like)
snake.register_fake(lambda x, alpha: torch.empty_like(x))
percentile.register_fake(lambda x, share: x.new_empty(x.shape[:-1]))


class Loudness(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = torch.nn.Conv1d(1, 4, 5)
        self.alpha = torch.nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, sound: Tensor) -> Tensor:
        return percentile(snake(self.filters(centre(sound)), self.alpha), 0.9)


if __name__ == "__main__":
    vulkan_backend.register_operator(snake, on="gpu")
    vulkan_backend.register_operator(percentile, on="cpu")
    model = Loudness().eval().requires_grad_(False)
    report = vulkan_backend.export(
        model,
        (torch.randn(2, 1, 64),),
        "loudness.pte",
        dynamic_shapes=[{2: torch.export.Dim("steps", min=8, max=4096)}],
        decompositions={centre: lambda x: x - x.mean(-1, keepdim=True)},
    )
    print(report)
    sound = torch.randn(2, 1, 1000)
    np.savez("loudness.npz", sound=sound, expected=model(sound))
