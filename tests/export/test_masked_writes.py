"""`x[mask] = values` and `x[mask] += values`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import InputError
from tests.export.checks import Model, check, check_without_torch

rn = torch.randn
EVERY_AND_NONE = [(torch.ones(5, 4, 3),), (-torch.ones(2, 4, 3),)]
BATCH = [{0: Dim("batch", max=5)}]


def test_updates_stay_on_the_gpu(tmp_path):
    def body(m, x):
        y, counts, rows, columns = x * 2, (x * 9).long(), x[..., 0] > 0, x[0] > 0
        y[rows] = m.token
        y[~rows] += m.token
        y[rows] /= x[rows] + 3
        y[:, columns] *= 3
        y[:, columns] = x[:, :1, 0]
        counts[rows] -= 1
        return y.index_put((rows,), m.token, accumulate=True), counts

    report = check(
        tmp_path, Model(body, token=rn(3)), rn(3, 4, 3), later=EVERY_AND_NONE, dynamic=BATCH
    )
    assert report.partitions == 1


def test_work_on_the_selected_rows_needs_only_numpy(tmp_path):
    def body(m, x):
        y, routed = x * 2, x[..., 0] > 0
        y[routed] += m.expert(x[routed]).tanh()
        y[x[..., 1] > 0] = x[x[..., 1] > 0].flip(0)
        y[x[:, 0, 0] > 0, torch.tensor([2])] = 7
        return y

    model, cpu = Model(body, expert=nn.Linear(3, 3)), ["aten.nonzero.default"]
    check_without_torch(tmp_path, model, rn(3, 4, 3), later=EVERY_AND_NONE, dynamic=BATCH, cpu=cpu)


def test_image_features_take_the_places_of_their_tokens(tmp_path):
    def body(m, ids, features):
        embedded = m.table(ids)
        embedded[ids == 0] = features
        return embedded

    model, ids = Model(body, table=nn.Embedding(5, 3)), torch.tensor([[1, 0, 0], [0, 4, 2]])
    later = [(ids * 0, rn(6, 3)), (ids, rn(1, 3))]
    dynamic = [None, {0: Dim("features", max=6)}]
    report = check(tmp_path, model, ids, rn(3, 3), later=later, dynamic=dynamic)
    with runtime_shim.load(report.path) as program, pytest.raises(InputError, match="as many"):
        program.run(ids, rn(2, 3))
