"""Recurrent layers, long running sums, and hashes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import InputError
from tests.export.checks import Model, assert_runs_like, check, check_without_torch
from vulkan_backend import export

rn = torch.randn
RECURRENT = "vkpte.recurrent.default"
LAYERS = {
    "LSTM": (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    "GRU": (nn.GRU, {"batch_first": True, "bidirectional": True}),
    "RNN": (nn.RNN, {"bias": False, "nonlinearity": "relu"}),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_one_call_for_any_length_and_batch(name, tmp_path):
    kind, options = LAYERS[name]
    layer = kind(4, 5, **options)
    model = Model(lambda m, x: (first := m.rnn(x), m.rnn(x * 2, first[1])), rnn=layer)
    later, dynamic = [(rn(1, 1, 4),), (rn(30, 3, 4),)], [{0: Dim("a", max=30), 1: Dim("b", max=9)}]
    report = check(tmp_path, model, rn(2, 3, 4), later=later, dynamic=dynamic)
    assert report.delegated[RECURRENT] == 2 * layer.num_layers * (1 + layer.bidirectional)


def test_a_traced_program_and_the_stock_target(tmp_path):
    model, x = nn.GRU(4, 5).eval(), rn(3, 4)
    traced = export(torch.export.export(model, (x,)), None, tmp_path / "traced.pte")
    stock = export(model, (x,), tmp_path / "stock.pte", target="stock")
    assert (RECURRENT in traced.delegated, RECURRENT in stock.delegated) == (True, False)
    for report in traced, stock:
        assert_runs_like(model, report.path, [(x,)])


@pytest.mark.parametrize("shape", [(70_001, 2), (256, 3), (513, 1)])
def test_a_running_sum_is_rounded_once(shape, tmp_path):
    x = torch.rand(shape) - torch.tensor([0.0, 0.45, 9])[: shape[1]]
    x[-9, 0] = torch.inf
    path = export(Model(lambda m, x: x.cumsum(0)), (x,), tmp_path / "m.pte").path
    with runtime_shim.load(path) as program:
        np.testing.assert_array_max_ulp(program.run(x)[0], x.double().cumsum(0).float().numpy(), 1)


def mixed(m, ids):
    """splitmix64's last steps, which wrap around 64 bits."""
    z = (ids ^ (ids >> 3)) * -0x40A7B892E31B1A47 + m.seeds
    z = (z ^ (z >> 37)) << 33
    return m.table(torch.div(z, 7, rounding_mode="trunc").remainder(11)), z, (z > 0).float() * 2


def test_a_hash_runs_on_the_host_and_the_rest_on_the_gpu(tmp_path):
    model = Model(mixed, seeds=torch.tensor([3, 2**50]), table=nn.Embedding(11, 4))
    ids = torch.randint(50_000, (5, 2))
    report = check_without_torch(tmp_path, model, ids, later=[(ids * 999,)], cpu=None, tolerance=0)
    assert "aten.embedding.default" in report.delegated
    assert "may pass 32 bits" in str(report)


def test_ordinary_index_arithmetic_stays_on_the_gpu(tmp_path):
    model = Model(lambda m, ids, mask: (mask.cumsum(1) * mask + ids * 4096) * mask)
    ids, mask = torch.randint(50_000, (2, 2, 5)), torch.ones(2, 5, dtype=torch.int64)
    path = check(tmp_path, model, ids[0], mask).path
    with runtime_shim.load(path) as program, pytest.raises(InputError, match="32-bit"):
        program.run(ids[1] + 2**20, mask)
    check_without_torch(tmp_path, model, ids[1] + 2**20, mask, cpu=None)


def test_stick_breaking_weights_of_any_length(tmp_path):
    def body(m, x):
        shares = m.score(x).sigmoid()
        return shares[:, 1:] * (1 - shares).cumprod(1)[:, :-1]

    model, dynamic = Model(body, score=nn.Linear(3, 2)), [{1: Dim.DYNAMIC(max=600)}]
    check(tmp_path, model, torch.randn(2, 9, 3), later=[(torch.randn(2, 600, 3),)], dynamic=dynamic)
