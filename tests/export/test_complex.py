"""Complex arithmetic, Fourier transforms and antialiased resizing run on the GPU."""

import pytest
import torch
from torch import fft
from torch.export import Dim
from torch.nn import functional

from tests.export.checks import Model, check, check_without_torch
from vulkan_backend import export

rn, pairs = torch.randn, torch.view_as_real


def rotate(m, x):
    turns = torch.polar(x[0, :, 0].abs(), x[1, :, 1]) * 1.5
    turned = (
        x[0, :, 2] * torch.view_as_complex(x[..., :2].contiguous()) * turns[None, :].unsqueeze(-3)
    )
    return pairs(turned[..., 1:].select(-2, 1)), pairs(turns)


def arithmetic(m, x):
    z, w = torch.complex(x[0], x[1]), torch.complex(x[1] * 1e-25, x[0] * 1e-25)
    others = (
        z / w * 1e-25,
        (z + 2j - x[0]).exp(),
        z.log(),
        z**3,
        z.sqrt(),
        1 / z,
        z.conj() * m.table,
    )
    return pairs(torch.stack(others)), w.abs() * 1e25, z.angle(), (z @ z.mH).real, z.mean(0).imag


def spectral_convolution(m, x):
    spectrum = fft.rfft2(x)
    kept = torch.zeros_like(spectrum)
    kept[:, :2, :2] = torch.einsum("bxy,xy->bxy", spectrum[:, :2, :2], m.table[:2, :2])
    return (
        fft.irfft2(kept, s=x.shape[1:]),
        fft.fftn(x, norm="ortho").real,
        fft.irfft(spectrum, 7, 1),
    )


def there_and_back(m, x):
    options = {"n_fft": 16, "hop_length": 4, "window": m.window}
    spectrum = torch.stft(x.flatten(1), **options, return_complex=True)
    return torch.istft(spectrum * (spectrum.abs() > 1), **options, length=23)


@pytest.mark.parametrize("body", [rotate, arithmetic, spectral_convolution, there_and_back])
def test_wholly_on_the_gpu(body, tmp_path):
    torch.manual_seed(0)
    model = Model(body, table=rn(4, 6, dtype=torch.complex64), window=torch.hann_window(16))
    assert check(tmp_path, model, rn(2, 4, 6)).partitions == 1


def test_the_stock_target_follows_products_and_leaves_transforms(tmp_path):
    assert not export(
        Model(rotate), (rn(2, 4, 6),), tmp_path / "m.pte", target="stock"
    ).cpu_operators
    model = Model(lambda m, x: pairs(fft.rfft(x)))
    assert export(model, (rn(8),), tmp_path / "m.pte", target="stock").cpu_operators


def test_complex_inputs_and_outputs_of_any_length(tmp_path):
    """Powers of two, mixed radices, a small prime, and large ones."""
    later = [(rn(2, n, dtype=torch.complex64),) for n in (2, 64, 400, 251, 257, 2 * 1009)]
    cpu = "aten.view_as_real_copy.default", "aten.view_as_complex_copy.default"
    model, dynamic = Model(lambda m, z: (fft.fft(z), fft.ifft(z * 1j))), [{1: Dim("n", max=4096)}]
    check_without_torch(tmp_path, model, *later[1], later=later, dynamic=dynamic, cpu=cpu)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing(mode, tmp_path):
    def resize(m, x):
        options = [{"size": (4, 30)}, {"size": (1, 5), "align_corners": True}]
        return [functional.interpolate(x, mode=mode, antialias=True, **each) for each in options]

    dynamic, later = [{2: Dim("h", max=40), 3: Dim("w", max=40)}], [(rn(1, 2, 40, 3),)]
    check(tmp_path, Model(resize), rn(1, 2, 17, 22), later=later, dynamic=dynamic)
    by_factor = Model(lambda m, x: functional.interpolate(x, None, 0.3, mode, antialias=True))
    check(tmp_path, by_factor, rn(1, 2, 17, 22))
