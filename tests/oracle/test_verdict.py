"""The verdict on files from the stock exporter, which the C++ runtime confirms if there is one."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn

from serialization.stock.verdict import stock_verdict
from tests.comparing import assert_matches
from tests.export.checks import Model, open_pte
from tests.oracle.runtime import Failed, Refused
from tests.stock.exporting import stock_export

rn = torch.randn


# The model, its input's shape, and what stops it.
FILES = {
    "indices": (Model(lambda _, x: x.nonzero()), (3, 4), "the file declares columns"),
    "norm": (nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 8, 3)), (1, 4, 6, 6), None),
    "volume": (nn.Conv3d(2, 2, 2), (1, 2, 3, 3, 3), "one or two spatial axes"),
    "groups": (nn.Conv2d(4, 6, 3, groups=2), (1, 4, 6, 6), "it mixes up these groups"),
    "missing": (Model(lambda _, x: (x > 0).logical_not()), (5,), "has no such operator"),
    "state": (Model(lambda m, x: m.total.add_(x) * 2, total=rn(5)), (5,), "number of arguments"),
    "crop": (Model(lambda _, x: F.pad(x.double(), (-1, 1))), (1, 1, 1, 3, 4), "negative padding"),
}


@pytest.fixture(scope="module", params=FILES)
def made(request, tmp_path_factory):
    model, shape, reason = FILES[request.param]
    inputs = (rn(shape),)
    folder = tmp_path_factory.mktemp("stock")
    if request.param == "indices":  # The stock partitioner fails on it.
        path = folder / "cpu.pte"
        path.write_bytes(to_edge(torch.export.export(model, inputs)).to_executorch().buffer)
    else:
        path, _ = stock_export(model.eval(), inputs, folder)
    return model, inputs, path, reason


def test_the_verdict_names_what_stops_a_file(made):
    _, _, path, reason = made
    verdict = stock_verdict(open_pte(path).methods.values())
    assert verdict.runs == (reason is None)
    assert all(reason in calls.reason for calls in verdict.stops)


def test_cpp_agrees(made, oracle):
    model, inputs, path, reason = made
    if reason is None:
        assert_matches(oracle.run(path, [inputs])[0], model(*inputs))
    else:
        with pytest.raises((Refused, Failed, AssertionError)):
            assert_matches(oracle.run(path, [inputs])[0], model(*inputs))
