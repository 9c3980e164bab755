"""What the export tests share: a module made from a function, and views into a written file."""

import copy
from pathlib import Path

import torch
from torch import nn

import runtime_shim
from runtime_shim.host.interpreter import torch_operators
from serialization.extras.metadata import METADATA_KEY, Metadata
from serialization.io.byte_range import ByteRange
from serialization.pte.reader import read_pte
from serialization.vk.delegate_blob import read_delegate
from tests.comparing import assert_within
from vulkan_backend import export


class Model(nn.Module):
    """Calls `body(self, *inputs)`. A plain tensor among the parts becomes a buffer."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def assert_runs_like(model, path, calls, tolerance=1e-5):
    """Make the calls in order on one loaded program, and on the model."""
    with runtime_shim.load(path) as program, torch.no_grad():
        for inputs in calls:
            outputs = program.run(*copy.deepcopy(inputs))
            assert_within(outputs, model(*copy.deepcopy(inputs)), tolerance)


def check(folder, model, *inputs, later=(), cpu=(), tolerance=1e-5, dynamic=None, **options):
    """Export, and assert which operators stay on the CPU and that the file agrees with eager."""
    path = folder / "model.pte"
    shapes = None if dynamic is None else (tuple(dynamic),)
    report = export(model, inputs, path, dynamic_shapes=shapes, **options)
    assert cpu is None or {call.operator for call in report.cpu_operators} == set(cpu), str(report)
    assert_runs_like(model, path, [inputs, *later], tolerance)
    return report


def check_without_torch(folder, model, *inputs, **options):
    report = check(folder, model, *inputs, **options)
    assert not torch_operators(open_pte(report.path).methods["forward"])
    return report


def open_pte(source):
    return read_pte(
        ByteRange.from_bytes(source.read_bytes() if isinstance(source, Path) else source)
    )


def graphs(source, method="forward"):
    return [read_delegate(d.blob)[0] for d in open_pte(source).methods[method].delegates]


def metadata(source):
    return Metadata.from_bytes(open_pte(source).named_data[METADATA_KEY].read())


def weight_blobs(source):
    named = open_pte(source).named_data.items()
    return {
        key: blob
        for key, blob in named
        if key != METADATA_KEY and not blob.read().startswith(b"vkptedbg")
    }
