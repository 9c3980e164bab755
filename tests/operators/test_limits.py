"""The device's real limits, which the table meets only in forced, smaller forms."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import Function, check

BINDING_FLOATS = 2**25  # 128 MiB, the least that Vulkan promises and all that lavapipe gives.


def test_a_table_larger_than_a_binding_serves_lookup_and_head(tmp_path):
    table = torch.randn(BINDING_FLOATS // 512 + 77, 512)
    model = Function(lambda ids, w: F.linear(F.embedding(ids, w), w), [table])
    check(model, (torch.tensor([0, len(table) - 1]),), tmp_path / "m.pte", devices=["native"])


def test_an_activation_larger_than_a_binding_and_a_grid_past_65535(tmp_path):
    model = Function(lambda x, y: (z := x + y, z.amax(1))[1] + z[:, -1])
    inputs = torch.randn(4099, 1), torch.randn(BINDING_FLOATS // 4096)
    check(model, inputs, tmp_path / "m.pte", devices=["native"])


@pytest.mark.parametrize("constant", [True, False])
def test_a_sum_longer_than_a_shader_may_loop(constant, tmp_path):
    x, w = (torch.randint(-2, 3, (rows, 1_100_003)).float() for rows in (2, 1))
    model, inputs = (Function(F.linear, [w]), (x,)) if constant else (Function(F.linear), (x, w))
    check(model, inputs, tmp_path / "m.pte", devices=["native"], tolerance=0)
