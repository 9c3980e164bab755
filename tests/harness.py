"""Export a function, run it on the device, and compare with eager PyTorch."""

from unittest import mock

import pytest
import torch
from msgspec.structs import replace

import runtime_shim
import vulkan_backend
from runtime_shim.compiler import encoder
from runtime_shim.compiler.kernels.variants import VARIANTS
from runtime_shim.profiles import CPU, DESKTOP, PROFILES
from serialization.model import Model
from tests.comparing import assert_matches

# VKPTE_FORCE settings that make one driver take the paths of other devices.
DEVICES = {
    "native": "",
    "discrete": "gpu,staging,noncoherent,alignment=256",
    "least Vulkan": "gpu,staging,noncoherent,alignment=256,features=,max_bindings=4",
    "minimal": "features=,max_binding_bytes=32768,max_groups=24,max_loop=600",
}
# "discrete" has a desktop card's profile, and "native" on lavapipe has a CPU's.
PROFILE_DEVICES = {
    name: f"profile={name}" for name, profile in PROFILES.items() if profile not in (CPU, DESKTOP)
}
# For cases with a matrix product, every variant as well.
VARIANT_DEVICES = {name: f"variant={name}" for name in VARIANTS}


class Function(torch.nn.Module):
    """Calls `fn(*inputs, *weights)`."""

    def __init__(self, fn, weights=()):
        super().__init__()
        self.fn = fn
        for index, weight in enumerate(weights):
            self.register_buffer(f"weight{index}", weight)

    def forward(self, *inputs):
        return self.fn(*inputs, *self.buffers())


def load(path, force="", **options):
    # `mock.patch.dict` would rebuild the whole environment, which a driver's threads are reading.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKPTE_FORCE", force)
        return runtime_shim.load(path, **options)


def check(model, inputs, path, *, tolerance=2e-5, devices=DEVICES, **options):
    """Assert that all of the model runs on the device and is right. Returns the export report."""
    report = vulkan_backend.export(model, inputs, path, **options)
    assert not report.cpu_operators
    assert report.partitions == 1
    with torch.no_grad():
        expected = model(*inputs)
    for name in devices:
        with load(path, (DEVICES | PROFILE_DEVICES | VARIANT_DEVICES)[name]) as program:
            assert_matches(program.run(*inputs), expected, tolerance, f"on the {name} device")
    return report


def flip_a_bit(path, name):
    """In place, in the bytes of the named parameter."""
    with Model(path) as model:
        key = next(key for key, names in model.metadata.weights.items() if name in names)
        offset = model.data[key].offset + model.data[key].size // 3
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def engine_of(program):
    with program.internals() as internals:
        return internals.engine


def compilation_of(program):
    """Of the program's one delegate, for the sizes that it ran last."""
    (delegate,) = engine_of(program).delegates
    return delegate.compilations()[-1]


def shaders_of(compilation):
    return [launch.shader for launch in compilation.launches]


def changed_pipelines(change):
    """A patch under which the compiler gives each pipeline the fields that `change` returns."""
    usual = encoder._final_pipeline

    def changed(*arguments):
        return replace(pipeline := usual(*arguments), **change(pipeline))

    return mock.patch.object(encoder, "_final_pipeline", changed)
