"""torchvision's operators, written out slowly, since it does not import beside the tests' torch.

Where it does import, the tests use the real ones, and hold these to them.
"""

import contextlib
import itertools
import math

import torch

with contextlib.suppress(ImportError, RuntimeError):
    import torchvision  # noqa: F401 - registers its operators.


def _between(image, y, x):
    """Bilinear, with zeros around the image."""
    total = torch.zeros(len(image), dtype=torch.float64)
    for row, column in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (y, x))):
        if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]:
            total += (1 - abs(y - row)) * (1 - abs(x - column)) * image[:, row, column]
    return total


def slow_roi_align(x, rois, scale, rows, columns, ratio, aligned):
    def weights(low, high, bins, pixels):
        """[bins, pixels]: the axes are independent of each other."""
        size = (high - low if aligned else max(high - low, 1)) / bins
        count, table = ratio if ratio > 0 else math.ceil(size), torch.zeros(bins, pixels)
        for place, step in itertools.product(range(bins), range(count)):
            if -1 <= (at := low + (place + (step + 0.5) / count) * size) <= pixels:
                distances = (torch.arange(pixels) - min(max(at, 0), pixels - 1)).abs()
                table[place] += (1 - distances).clamp(min=0) / count
        return table

    result = x.new_zeros(len(rois), x.shape[1], rows, columns)
    for number, roi in enumerate(rois):
        left, top, right, bottom = (roi[1:] * scale - aligned / 2).tolist()
        down, across = (
            weights(top, bottom, rows, x.shape[2]),
            weights(left, right, columns, x.shape[3]),
        )
        result[number] = down @ x[int(roi[0])].float() @ across.T
    return result


def slow_deform_conv2d(x, weight, offset, mask, bias, *numbers):
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, parts, use_mask = numbers
    (batch, _, rows, columns), (kernel_h, kernel_w) = offset.shape, weight.shape[2:]
    shape = batch, parts, kernel_h, kernel_w, rows, columns
    moves = offset.reshape(*shape[:4], 2, rows, columns).movedim(4, -1)
    gains = mask.reshape(shape) if use_mask else torch.ones(shape)
    taps = torch.zeros(*shape, x.shape[1] // parts)
    for at in itertools.product(*map(range, shape)):
        image, part, i, j, row, column = at
        down, across = moves[at].tolist()
        down += row * stride_h + i * dilation_h - pad_h
        across += column * stride_w + j * dilation_w - pad_w
        taps[at] = gains[at] * _between(x[image].chunk(parts)[part], down, across)
    taps = taps.movedim(-1, 2).flatten(1, 2).unflatten(1, (groups, -1))
    result = torch.einsum("ngcijhw,gocij->ngohw", taps, weight.unflatten(0, (groups, -1)))
    return (result.flatten(1, 2) + bias[:, None, None]).contiguous()


def _operator(name, schema, function, shape):
    if not hasattr(torch.ops.torchvision, name):
        op = torch.library.custom_op(
            f"torchvision::{name}", function, mutates_args=(), schema=schema
        )
        op.register_fake(lambda x, *rest: x.new_empty(shape(x, *rest)))
    return getattr(torch.ops.torchvision, name)


roi_align = _operator(
    "roi_align",
    "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio, bool aligned) -> Tensor",
    slow_roi_align,
    lambda x, rois, _, rows, columns, *__: (rois.shape[0], x.shape[1], rows, columns),
)
deform_conv2d = _operator(
    "deform_conv2d",
    "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor",
    slow_deform_conv2d,
    lambda x, weight, offset, *_: (x.shape[0], weight.shape[0], *offset.shape[2:]),
)
