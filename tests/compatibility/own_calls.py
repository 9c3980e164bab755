"""A release's files with the calls, instructions and kinds of weight that plain layers lack."""

import torch
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e import allow_exported_model_train_eval

from tests import vision
from tests.export import test_complex, test_control, test_pt2e, test_sequences
from tests.export.checks import Model
from tests.operators.cases import BOXES
from vkpte.debugging.stored_weights import dequantised

rn = torch.randn


def checked(_, ids):
    torch._assert_async((ids != 1).all(), "1 is reserved")
    return nn.functional.one_hot(ids, 4) * 0.5


def systems(_, x):
    matrix = x @ x.T + torch.eye(4)
    return torch.linalg.solve(matrix, x), torch.linalg.cholesky(matrix), x.cumprod(0)


def branching(m, x):
    """Each side gets a graph. The random numbers are drawn, but change no answer."""
    drawn = (torch.rand_like(x) < 2).float()
    return m.layer(x * drawn).relu() if x.shape[0] > 4 else m.layer(x) + 1


def regions(m, x):
    layer, numbers = m.align, (1, 1, 1, 1, 1, 1, 1, 1, False)
    x = vision.deform_conv2d(x, layer.weight, m.flow(x), x.new_zeros(3, 1), layer.bias, *numbers)
    return vision.roi_align(x, m.boxes, 0.5, 2, 2, -1, True)


def write(sample):
    """`sample` takes a name, a model, its inputs and export's options."""
    layers = {"lstm": nn.LSTM(3, 4, proj_size=2), "gru": nn.GRU(2, 2, bidirectional=True)}
    model = Model(lambda m, x: m.gru(m.lstm(x)[0])[0].cumsum(0), **layers)
    shapes = {"inputs": ({0: Dim("steps", max=9)},)}
    sample("recurrent", model, rn(3, 1, 3), rn(5, 1, 3), dynamic_shapes=shapes)
    sample("signal", Model(test_complex.there_and_back, window=torch.hann_window(16)), rn(2, 4, 6))
    resize = nn.functional.interpolate
    model = Model(lambda m, x: resize(x, (2, 3), mode="bicubic", antialias=True))
    sample("antialias", model, rn(1, 1, 7, 5))

    sample("loop", Model(test_control.halving, layer=nn.Linear(4, 4)), rn(3, 4))
    model = Model(test_control.MASKED["rows, then a layer"], layer=nn.Linear(4, 2))
    sample("filter", model, rn(6, 4), rn(6, 4).abs())
    model = Model(test_sequences.mixed, seeds=torch.tensor([3, 2**50]), table=nn.Embedding(11, 4))
    sample("hash", model, torch.tensor([[5, 2**40]]))

    detect, corners = test_control.detector().body, torch.rand(9, 2) * 2
    model = Model(lambda m, x: detect(m, x[:, :4], x[:, 4]))
    sample("detector", model, torch.cat([corners, corners + 1, rn(9, 1)], 1))
    sample("rounded", Model(lambda m, x: (x * 3).bfloat16().float() + 1), rn(5))
    sample("checked", Model(checked), torch.tensor([2, 0, 3]))
    sample("systems", Model(systems), rn(4, 4))
    model, shapes = Model(branching, layer=nn.Linear(4, 3)), {"inputs": ({0: Dim("n", max=9)},)}
    sample("variants", model, rn(6, 4), rn(2, 4), dynamic_shapes=shapes)
    layers = {"flow": nn.Conv2d(2, 18, 1), "align": nn.Conv2d(2, 2, 3)}
    sample("regions", Model(regions, boxes=BOXES, **layers), rn(3, 2, 5, 6))

    sample("replaceable", nn.Sequential(nn.Linear(4, 3)), rn(2, 4), replaceable=["0.weight"])
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 2, 2))
    reference = dequantised(model, "int8")
    sample("convolution-int8", model, rn(1, 2, 4, 4), reference=reference, quantize="int8")

    x, model = rn(2, 32), nn.Sequential(nn.Linear(32, 6, bias=False))
    for name, options in ("static", {}), ("dynamic", {"is_dynamic": True}):
        quantizer = test_pt2e.xnnpack(is_per_channel=True, **options)
        converted = test_pt2e.converted(model, (x,), quantizer)
        allow_exported_model_train_eval(converted)
        sample(f"pt2e-{name}", converted, x)
    sample("8da4w", test_pt2e.int8_activations_int4_weights(model), x)
