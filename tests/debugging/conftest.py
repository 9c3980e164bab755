import copy
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from tests.debugging.faults import HOSTILE, nudged
from vulkan_backend import export


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """model.pt2 with in.npz; good.pte; and bad.pte, whose layer `HOSTILE` has a changed weight."""
    folder = tmp_path_factory.mktemp("shipped")
    torch.manual_seed(0)
    layers = {"first": nn.Linear(32, 32), "act": nn.ReLU(), HOSTILE: nn.Linear(32, 32)}
    layers |= {"again": nn.ReLU(), "last": nn.Linear(32, 32), "<script>": nn.Softmax(-1)}
    layers["last"].weight = layers["first"].weight
    model, x = nn.Sequential(OrderedDict(layers)).eval().requires_grad_(False), torch.randn(4, 32)
    faulty = copy.deepcopy(model)
    nudged(faulty.get_submodule(HOSTILE).weight)
    export(model, (x,), folder / "good.pte")
    export(faulty, (x,), folder / "bad.pte")
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    np.savez(folder / "in.npz", input=x)
    return folder


@pytest.fixture
def folder(shipped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shipped, tmp_path / "here"))
