"""The two ways in which outputs are held against eager PyTorch's. Shape and dtype come first."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves


def as_numpy(value):
    tensor = torch.as_tensor(value).detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_matches(outputs, expected, tolerance=2e-5, note=""):
    """For single operators: a float may be off by `tolerance` of its own plus the typical size."""
    for got, want, dtype in _floats(outputs, expected, note):
        relative = max(tolerance, 2 * torch.finfo(dtype).eps)
        sizes = np.abs(want[np.isfinite(want)])
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        absolute = max(relative * typical, 2.0**-126)  # Vulkan may flush subnormals to zero.
        np.testing.assert_allclose(got, want, relative, absolute, err_msg=note)


def assert_within(outputs, expected, tolerance=1e-5):
    """For models: a float may be off by `tolerance` of the largest. Returns the worst share."""
    worst = 0.0
    for got, want, _ in _floats(outputs, expected):
        finite = np.isfinite(want)
        scale = np.abs(want[finite]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        worst = max(worst, np.abs(got[finite] - want[finite]).max(initial=0) / (scale or 1))
    return worst


def _floats(outputs, expected, note=""):
    """Each pair of float arrays, with its dtype. All else must be equal."""
    expected = tree_leaves(expected)
    assert len(outputs) == len(expected), note
    for got, want in zip(outputs, expected, strict=True):
        if want is None or type(want) is float:
            assert (got.shape, got.item()) == ((), want), note
            continue
        want = torch.as_tensor(want)
        assert (got.shape, f"torch.{got.dtype.name}") == (want.shape, str(want.dtype)), note
        if want.is_complex():
            got, want = np.stack([got.real, got.imag], -1), torch.view_as_real(want.resolve_conj())
        if want.is_floating_point():
            yield got.astype(np.float64), as_numpy(want).astype(np.float64), want.dtype
        else:
            np.testing.assert_array_equal(got, as_numpy(want), err_msg=note)
