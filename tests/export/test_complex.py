"""Complex products of real tensors run on the GPU."""

import torch

from tests.harness import Function, check


def test_a_rotation_by_complex_products(tmp_path):
    def rotate(x, angles, gains):
        turns = torch.polar(gains, angles) * 1.5
        turned = gains * torch.view_as_complex(x) * turns[None, :, :].unsqueeze(-3)[..., 1:, :]
        return torch.view_as_real(turned.select(-2, 1)), torch.view_as_real(turns)

    inputs = torch.randn(2, 3, 4, 2), torch.randn(4, 4), torch.rand(4)
    assert "aten.cos.default" in check(Function(rotate), inputs, tmp_path / "m.pte").delegated
