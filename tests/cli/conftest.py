import copy
import shutil

import numpy as np
import pytest
import torch

import vulkan_backend


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(64, 128)
        self.head = torch.nn.Linear(128, 3)

    def forward(self, x, shift):
        return {"logits": self.head(self.backbone(x).relu()) - shift}


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A base model and a fine-tune of its head, with inputs and eager's answers."""
    folder = tmp_path_factory.mktemp("exported")
    torch.manual_seed(0)
    base, inputs = Classifier().eval(), (torch.randn(2, 64), torch.randn(2, 3))
    tuned = copy.deepcopy(base)
    tuned.head.reset_parameters()
    for name, model in [("base", base), ("tuned", tuned)]:
        objects = {"[red]labels\x1b[2J": b"cat dog fish"}
        vulkan_backend.export(model, inputs, folder / f"{name}.pte", objects=objects)
        np.save(folder / f"{name}.npy", model(*inputs)["logits"].detach())
    torch.export.save(torch.export.export(base, inputs), folder / "base.pt2")
    np.savez(folder / "in.npz", shift=inputs[1], x=inputs[0])
    return folder


@pytest.fixture
def folder(exported, tmp_path, monkeypatch):
    """The current folder, with its own copy of the exported files."""
    path = shutil.copytree(exported, tmp_path / "mödels here")
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def assert_runs(vkpte):
    def check(model, expected, *options):
        result = vkpte("run", model, "-o", "out.npz", *(options or ("--inputs", "in.npz")))
        assert result.status == 0, result.err
        np.testing.assert_allclose(np.load("out.npz")["logits"], np.load(expected), atol=1e-5)

    return check
