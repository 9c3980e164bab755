"""Export a function, run it on the device, and compare with eager PyTorch."""

import os
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree

import runtime_shim
import vulkan_backend
from runtime_shim.kernels.variants import VARIANTS

# VKPTE_FORCE settings that make one driver take the paths of other devices.
DEVICES = {
    "native": "",
    "discrete": "gpu,staging,noncoherent,alignment=256",
    "least Vulkan": "gpu,staging,noncoherent,alignment=256,features=,max_bindings=4",
    "minimal": "features=,max_binding_bytes=32768,max_groups=24,max_loop=600",
}
# For cases with a matrix product, every variant as well.
VARIANT_DEVICES = {name: f"variant={name}" for name in VARIANTS}


class Function(torch.nn.Module):
    """Calls `fn(*inputs, *weights)`."""

    def __init__(self, fn, weights=()):
        super().__init__()
        self.fn = fn
        for index, weight in enumerate(weights):
            self.register_buffer(f"weight{index}", weight)

    def forward(self, *inputs):
        return self.fn(*inputs, *self.buffers())


def load(path, force="", **options):
    with mock.patch.dict(os.environ, VKPTE_FORCE=force):
        return runtime_shim.load(path, **options)


def as_numpy(tensor):
    tensor = torch.as_tensor(tensor).detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_matches(outputs, expected, tolerance=2e-5, note=""):
    """Shape and dtype first. Floats may differ by `tolerance` of their own plus typical size."""
    expected = _pytree.tree_leaves(expected)
    assert len(outputs) == len(expected), note
    for got, want in zip(outputs, map(torch.as_tensor, expected), strict=True):
        assert (got.shape, got.dtype.name) == (want.shape, str(want.dtype)[6:]), note
        reference = as_numpy(want)
        if not want.is_floating_point():
            np.testing.assert_array_equal(got, reference, err_msg=note)
            continue
        relative = max(tolerance, 2 * torch.finfo(want.dtype).eps)
        sizes = np.abs(reference[np.isfinite(reference)].astype(np.float64))
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        absolute = max(relative * typical, 2.0**-126)  # Vulkan may flush subnormals to zero.
        np.testing.assert_allclose(
            got.astype(np.float64), reference, relative, absolute, err_msg=note
        )


def check(model, inputs, path, *, tolerance=2e-5, devices=DEVICES, **options):
    """Assert that all of the model runs on the device and is right. Returns the export report."""
    report = vulkan_backend.export(model, inputs, path, **options)
    assert not report.cpu_operators
    assert report.partitions == 1
    with torch.no_grad():
        expected = model(*inputs)
    for name in devices:
        with load(path, (DEVICES | VARIANT_DEVICES)[name]) as program:
            assert_matches(program.run(*inputs), expected, tolerance, f"on the {name} device")
    return report
