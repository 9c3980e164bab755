"""A large program is decomposed by tracing each kind of call once."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests import harness
from tests.comparing import assert_matches
from tests.export.checks import Model
from vulkan_backend import export
from vulkan_backend.compat.retrace import Retracer
from vulkan_backend.frontend import decompose


def residual(m, x):
    y = m.layer(x).softmax(-1)
    same = y.contiguous()
    y += x
    y.relu_()
    return same.flatten().chunk(2)[1], nn.functional.dropout(y, 0.5, False).std(0)


def buffers(m, x):
    before = m.total.clone()
    m.total.add_(x.sum(0)).mul_(0.5)
    m.last.copy_(x[-1])
    return m.total.view(2, 2) - before.view(2, 2) + m.last[:2]


def live_view(m, x):
    y = x * 2
    row = y[0]
    y.sub_(1)
    return row.exp2()


def write_to_a_view(m, x):
    y = x * 2
    y[:, 1].zero_()
    return y


def stale_view_of_a_buffer(m, x):
    half = m.total[:2]
    m.total.add_(x[0])
    return half + 1


@pytest.mark.parametrize(
    ("forward", "suits"),
    [
        (residual, True),
        (buffers, True),
        (live_view, False),
        (write_to_a_view, False),
        (stale_view_of_a_buffer, False),
    ],
)
def test_writes_are_followed_or_left_to_torch(forward, suits, tmp_path, monkeypatch):
    retraced, retrace = [], Retracer.retrace
    monkeypatch.setattr(decompose, "_MANY_NODES", 0)
    monkeypatch.setattr(Retracer, "retrace", lambda *a: retraced.append(1) or retrace(*a))
    model = Model(forward, layer=nn.Linear(4, 4)).eval().requires_grad_(False)
    for name in "total", "last":
        model.register_buffer(name, torch.ones(4))
    shapes = [({0: Dim.DYNAMIC(max=9)},)]
    report = export(model, (torch.randn(3, 4),), tmp_path / "m.pte", dynamic_shapes=shapes)
    assert (not retraced, report.cpu_operators) == (suits, ())
    with harness.load(report.path) as program:
        for x in torch.randn(5, 4), torch.randn(2, 4):
            assert_matches(program.run(x), model(x), 1e-5)
