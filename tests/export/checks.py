"""What the export tests share: a module made from a function, and comparison with eager."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import runtime_shim
from serialization.byte_range import ByteRange
from serialization.delegate_blob import read_delegate
from serialization.metadata import METADATA_KEY, Metadata
from serialization.pte_reader import read_pte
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


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy().copy()


def assert_matches(outputs, expected, tolerance=1e-5):
    """Floats agree within `tolerance` of the largest expected value, and the rest exactly."""
    expected = tree_leaves(expected)
    assert len(outputs) == len(expected)
    for got, want in zip(outputs, expected, strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        assert (got.shape, f"torch.{got.dtype}") == (tuple(want.shape), str(want.dtype))
        want = as_numpy(want)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got.astype(want.dtype), want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def assert_runs_like(model, path, calls, tolerance=1e-5):
    """Make the calls in order on one loaded program, and on the model."""
    with runtime_shim.load(path) as program, torch.no_grad():
        for inputs in calls:
            outputs = program.run(*copy.deepcopy(inputs))
            assert_matches(outputs, model(*copy.deepcopy(inputs)), tolerance)


def check(folder, model, *inputs, later=(), cpu=(), tolerance=1e-5, dynamic=None, **options):
    """Export, and assert which operators stay on the CPU and that the file agrees with eager."""
    path = folder / "model.pte"
    shapes = None if dynamic is None else (tuple(dynamic),)
    report = export(model, inputs, path, dynamic_shapes=shapes, **options)
    assert {call.operator for call in report.cpu_operators} == set(cpu), str(report)
    assert_runs_like(model, path, [inputs, *later], tolerance)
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
