"""Models with torchvision's `roi_align` and `deform_conv2d`."""

import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import InputError
from tests import vision
from tests.export.checks import Model, check
from tests.operators.cases import BOXES

rn = torch.randn
SIDES = {2: Dim("height", min=4, max=40), 3: Dim("width", min=4, max=40)}


def test_a_mask_head_on_any_number_of_boxes(tmp_path):
    def body(m, x, boxes):
        return m.head(vision.roi_align(m.stem(x), boxes, 0.5, 4, 4, -1, True)).sigmoid()

    model = Model(body, stem=nn.Conv2d(3, 4, 1), head=nn.ConvTranspose2d(4, 1, 2, 2))
    later, dynamic = [(rn(3, 3, 21, 5), BOXES[:1])], [SIDES, {0: Dim("boxes", max=9)}]
    report = check(tmp_path, model, rn(3, 3, 9, 12), BOXES, later=later, dynamic=dynamic)
    with runtime_shim.load(report.path) as program, pytest.raises(InputError, match="index 3 is"):
        program.run(rn(3, 3, 9, 12), BOXES + 1)


@pytest.mark.slow
def test_frames_aligned_by_a_deformable_convolution(tmp_path):
    def body(m, x):
        moves, layer = 3 * m.flow(x), m.align
        numbers = 1, 1, 1, 1, 1, 1, 1, 2, False
        return vision.deform_conv2d(x, layer.weight, moves, x.new_zeros(2, 1), layer.bias, *numbers)

    model = Model(body, flow=nn.Conv2d(4, 36, 1), align=nn.Conv2d(4, 3, 3))
    check(tmp_path, model, rn(2, 4, 5, 6), later=[(rn(2, 4, 7, 4),)], dynamic=[SIDES])


@pytest.mark.skipif("torchvision" not in sys.modules, reason="torchvision does not import")
def test_the_stand_ins_are_torchvisions():
    for ratio, aligned in (2, False), (3, True), (-1, True), (0, False):
        arguments = rn(3, 2, 9, 13), BOXES, 0.5, 3, 2, ratio, aligned
        torch.testing.assert_close(vision.slow_roi_align(*arguments), vision.roi_align(*arguments))
    tensors = rn(2, 6, 5, 4), rn(4, 3, 3, 2), 2 * rn(2, 36, 3, 6), rn(2, 18, 3, 6), rn(4)
    arguments = *tensors, 2, 1, 1, 2, 1, 2, 2, 3, True
    torch.testing.assert_close(
        vision.slow_deform_conv2d(*arguments), vision.deform_conv2d(*arguments)
    )
