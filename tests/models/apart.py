"""Export a model, run the file in a process without torch, and compare with eager."""

import subprocess
import sys

import numpy as np
import torch

from tests.comparing import assert_within
from vulkan_backend import export

TOLERANCE = 1e-3

_RUN = """
import sys, numpy, runtime_shim
with runtime_shim.load(sys.argv[1]) as program:
    for name in sys.argv[2:]:
        numpy.savez(name + ".out.npz", *program.run(**numpy.load(name)))
assert "torch" not in sys.modules
"""


def assert_sound(outputs, expected, tolerance=TOLERANCE):
    """A whole model's outputs are also finite and not all zero, or agreeing would mean little."""
    assert all(np.isfinite(output).all() and output.any() for output in outputs)
    return assert_within(outputs, expected, tolerance)


def check_model(
    folder, model, inputs, later=(), dynamic_shapes=None, tolerance=TOLERANCE, **options
):
    """The model is one partition, and each output is within `tolerance` of its largest value."""
    report = export(model, inputs, folder / "model.pte", dynamic_shapes=dynamic_shapes, **options)
    assert (report.partitions, report.cpu_operators) == (1, ()), str(report)
    calls = {folder / f"{index}.npz": call for index, call in enumerate([inputs, *later])}
    for path, call in calls.items():
        np.savez(path, **{name: tensor.numpy() for name, tensor in call.items()})
    subprocess.run([sys.executable, "-c", _RUN, report.path, *calls], check=True)
    report.path.unlink()

    errors = []
    for path, call in calls.items():
        with torch.no_grad():
            outputs = list(np.load(f"{path}.out.npz").values())
            errors.append(assert_sound(outputs, model(**call), tolerance))
    print(f"largest error: {max(errors):.1e}")
    return report


def padded_tokens(batch, length, vocabulary=1000):
    """Token ids with a mask that pads each row by a different amount."""
    random = torch.Generator().manual_seed(batch * length)
    lengths = (length - (torch.arange(batch) + 1) * (length // 4)).clamp(min=1)
    mask = (torch.arange(length) < lengths[:, None]).long()
    ids = torch.randint(1, vocabulary, (batch, length), generator=random)
    return {"input_ids": ids * mask, "attention_mask": mask}
