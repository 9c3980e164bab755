"""A failure names the layer and the operator that the model's author wrote."""

import re

import pytest
import torch
import torch.nn.functional as F

from serialization import ExportError
from tests.export.checks import Model, check
from vulkan_backend import export


def printed(m, x):
    torch.ops.aten._print("here")
    return x + 1


FAILURES = {
    "linalg_lu_factor": lambda m, x: torch.linalg.lu_factor(x)[0],
    "_print": printed,
    "__bool__": lambda m, x: x if x.sum() > 0 else -x,
    "chunk": lambda m, x: x[x > 0].chunk(2)[0],
    "unbind": lambda m, x: x.nonzero().unbind(0)[0],
    "median": lambda m, x: x[x > 0].median(),
}


@pytest.mark.parametrize("operator", FAILURES)
def test_the_layer_and_the_operator_are_named(operator, tmp_path):
    model = Model(lambda m, x: m.block(x), block=Model(FAILURES[operator]))
    with pytest.raises(ExportError) as caught:
        export(model, (torch.randn(3, 3),), tmp_path / "m.pte")
    message = str(caught.value)
    assert operator in message and "'block'" in message
    assert not re.search(r"with_effects|\bu\d", message)


UNDECIDED = {
    "topk": lambda x: x.topk(2)[0],
    "pad": lambda x: F.pad(x[None], (2, 2), "reflect"),
    "conv": lambda x: F.conv1d(x[None, None], torch.ones(1, 1, 3)),
    "interpolate": lambda x: F.interpolate(x[None, None], scale_factor=1.5),
}


@pytest.mark.parametrize("kind", UNDECIDED)
def test_what_torch_asks_of_a_size_from_data_is_no_failure(kind, tmp_path):
    model = Model(lambda m, x: UNDECIDED[kind](x[x > 0]))
    check(tmp_path, model, torch.arange(-3.0, 5), later=[(torch.arange(8.0),)], cpu=None)
