import numpy as np
import pytest
import torch
import torch.nn.functional as F

import vulkan_backend
from runtime_shim.delegate import MAX_PLAYBACKS
from serialization import InputError
from tests.comparing import assert_matches
from tests.harness import Function, compilation_of, load


def block(x, w):
    x = F.layer_norm(F.linear(x, w), (8,))[None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=True).amax(-1)


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("plans") / "m.pte", Function(block, [torch.randn(8, 5)])
    shapes = (({0: torch.export.Dim("n", max=60)},),)
    vulkan_backend.export(model, (torch.randn(4, 5),), path, dynamic_shapes=shapes)
    return path, model


def test_any_size_in_any_order_with_a_bounded_cache(dynamic):
    path, model = dynamic
    inputs = [torch.randn(n, 5) for n in (3, 60, 1, 17, 2, 59, 16, 33, 5, 48, 3, 1)]
    assert len(inputs) > MAX_PLAYBACKS
    with load(path) as program:
        outputs = [program.run(x) for x in inputs]
        for x, output in zip(inputs, outputs, strict=True):  # Later runs left them alone.
            assert_matches(output, model(x))
        full = program.stats
        for n in range(35, 47):
            program.run(np.ones((n, 5), np.float32))
        assert program.stats.pipelines == full.pipelines
        assert program.stats.device_bytes < full.device_bytes + 16384


def test_products_with_and_without_an_activation_share_a_pipeline(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
    x = torch.randn(5, 32)
    vulkan_backend.export(model, (x,), tmp_path / "m.pte")
    with load(tmp_path / "m.pte") as program:
        assert_matches(program.run(x), model(x))
        first, second = compilation_of(program).plan.dispatches
    assert first.pipeline == second.pipeline


def test_a_size_past_the_bound_is_an_error(dynamic):
    with load(dynamic[0]) as program, pytest.raises(InputError, match="61"):
        program.run(np.ones((61, 5), np.float32))
