"""Each fusion: where it applies, where it must not, and that the answer stays."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.checks import Model, check, weight

rn = torch.randn
BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"


def trained(norm):
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return norm


FOLDED = {
    "conv": lambda: (nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), (2, 4, 5, 5)),
    "no bias": lambda: (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6, affine=False), (2, 4, 5)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6), (1, 4, 3, 3)),
    "linear": lambda: (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
}


@pytest.mark.parametrize("kind", FOLDED)
def test_batch_norm_folds(kind, tmp_path):
    layer, norm, shape = FOLDED[kind]()
    report = check(tmp_path, nn.Sequential(layer, trained(norm)).eval(), rn(shape))
    assert sum(report.delegated.values()) == 1


def test_batch_norm_over_another_axis_stays(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), trained(nn.BatchNorm1d(6))).eval()
    assert BATCH_NORM in check(tmp_path, model, rn(2, 6, 4)).delegated


def test_batch_norm_stays_when_its_input_is_used_again(tmp_path):
    def body(m, x):
        y = m.conv(x)
        return m.norm(y) + y

    model = Model(body, conv=nn.Conv2d(2, 3, 1), norm=trained(nn.BatchNorm2d(3)))
    assert BATCH_NORM in check(tmp_path, model, rn(1, 2, 3, 3)).delegated


PRODUCTS = {
    "mm": (lambda m, x: x @ m.w, "aten.linear.default"),
    "addmm": (lambda m, x: torch.addmm(m.b, x, m.w), "aten.linear.default"),
    "scaled": (lambda m, x: torch.addmm(m.b, x, m.w, beta=2, alpha=3), "aten.addmm.default"),
    "matrix bias": (lambda m, x: torch.addmm(m.full, x, m.w), "aten.addmm.default"),
    "constant on the left": (lambda m, x: m.w @ x, "aten.mm.default"),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_products_with_a_constant(kind, tmp_path):
    body, expected = PRODUCTS[kind]
    model = Model(body, w=weight(4, 3), b=weight(3), full=weight(3, 3))
    assert check(tmp_path, model, rn(3, 4)).delegated == {expected: 1}


def normed(x, power=2, axis=-1):
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-3)


NORMS = {
    "with gain": (lambda m, x: m.gain * normed(x.float()), 1),
    "bare": (lambda m, x: normed(x), 1),
    "functional": (lambda m, x: F.rms_norm(x, (6,), m.gain, 1e-3), 1),
    "read before the gain": (lambda m, x: ((y := normed(x)) * m.gain, y), 1),
    "another axis": (lambda m, x: normed(x, axis=0) * m.gain, 0),
    "another power": (lambda m, x: normed(x, power=4), 0),
}


@pytest.mark.parametrize("kind", NORMS)
def test_rms_norm(kind, tmp_path):
    body, fused = NORMS[kind]
    report = check(tmp_path, Model(body, gain=weight(6)), rn(6, 6))
    assert report.delegated.get("et_vk.rms_norm.default", 0) == fused


def test_equal_scalars_of_different_types_stay_apart(tmp_path):
    model = Model(lambda m, x: (x + 1, x + 1.0, 1 / (x * 0.0), 1 / (x * -0.0), x * True))
    check(tmp_path, model, torch.tensor([1, 2]))


STRIDED = {
    "of a transpose": lambda m, x: (x * 2).t().as_strided((2, 3), (1, 2)),
    "of a slice": lambda m, x: (x + 1)[1:].as_strided((2, 2), (1, 3)),
    "of a transposed result": lambda m, x: (x.t() * 2).as_strided((2, 3), (1, 2), 1),
    "diagonal": lambda m, x: x.t().diagonal(1) + x.unfold(1, 2, 1).sum(),
}


@pytest.mark.parametrize("kind", STRIDED)
def test_as_strided_addresses_the_storage_that_eager_has(kind, tmp_path):
    check(tmp_path, Model(STRIDED[kind]), rn(3, 4))
