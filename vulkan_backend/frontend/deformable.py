"""torchvision's deformable convolution, as a `grid_sample` of every tap and a 1x1 convolution."""

import torch
from torch import Tensor
from torch.nn import functional


def deform_conv2d(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    (batch, channels, height, width), (rows, columns) = x.shape, offset.shape[2:]
    kernel_h, kernel_w = weight.shape[2:]
    taps, images = kernel_h * kernel_w, batch * offset_groups
    exact = torch.promote_types(x.dtype, torch.float32)  # A half cannot hold a position.
    moves = offset.reshape(images, kernel_h, kernel_w, 2, rows, columns).to(exact)
    down = torch.arange(kernel_h).view(-1, 1, 1, 1) * dilation_h - pad_h
    down = moves[:, :, :, 0] + (down + torch.arange(rows).unsqueeze(1) * stride_h)
    across = torch.arange(kernel_w).view(-1, 1, 1) * dilation_w - pad_w
    across = moves[:, :, :, 1] + (across + torch.arange(columns) * stride_w)
    grid = torch.stack([(2 * across + 1) / width - 1, (2 * down + 1) / height - 1], -1)
    sampled = functional.grid_sample(
        x.reshape(images, channels // offset_groups, height, width).to(exact),
        grid.reshape(images, taps * rows, columns, 2),
        align_corners=False,
    )
    if use_mask:
        sampled = sampled * mask.reshape(images, 1, taps * rows, columns)
    sampled = sampled.to(x.dtype).reshape(batch, channels * taps, rows, columns)
    return functional.conv2d(sampled, weight.flatten(1)[..., None, None], bias, groups=groups)
