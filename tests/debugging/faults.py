"""Plant one fault in one layer, and ask `compare` where it is."""

import contextlib
import dataclasses
from unittest import mock

import torch

from runtime_shim.compiler.kernels.elementwise import compute_into
from runtime_shim.compiler.kernels.gemm import Matmul
from runtime_shim.compiler.operators import OPERATORS, canonical_name
from runtime_shim.debugging.calls import call_table
from serialization.model import Model
from vkpte.debugging import compare
from vulkan_backend import export
from vulkan_backend.frontend.half_ranges import Float32Values

HOSTILE = "</script><img src=x onerror=alert(1)>[red]"


@contextlib.contextmanager
def changed(parameter, change):
    original = parameter.data
    parameter.data = change(original.clone())
    try:
        yield
    finally:
        parameter.data = original


def nudged(values):
    """One row in 16, by a tenth of the values' size."""
    values[::16] += 0.1 * values.square().mean().sqrt() * torch.randn_like(values[::16])
    return values


@contextlib.contextmanager
def wrong_kernel(path, module, operator, only_fused=False):
    """The runtime's kernel for that one call gives the first eighth of its last axis 10% short."""
    with Model(path) as model:
        calls = call_table(model, "forward").calls
    call = next(c for c in calls if c.module == module and operator in c.operator)
    name = canonical_name(call.operator)
    right = OPERATORS[name]

    def spoil(planner, result):
        part = result.narrow(-1, 0, -(-result.shape[-1] // 8))
        compute_into(planner, "mul", part, part, 0.9)

    def function(planner, *args):
        results = right.function(planner, *args)
        if planner.call.calls == (call.index,):
            spoil(planner, results[0] if isinstance(results, list | tuple) else results)
        return results

    def split(launch, planner):
        split_product(launch, planner)
        if len(launch.calls) > 1 and launch.calls[0] == call.index:
            spoil(planner, launch.operands["result"])
            planner.worklist.launches.pop().split(planner)

    split_product = Matmul.split
    with (
        mock.patch.object(Matmul, "split", split)
        if only_fused
        else mock.patch.dict(OPERATORS, {name: dataclasses.replace(right, function=function)})
    ):
        yield


def first(model, path, inputs, **options):
    row = compare(model, path, inputs, **options).first_divergence
    return row and row.module


def assert_clean(model, path, inputs, **options):
    result = compare(model, path, inputs, **options)
    assert result.first_divergence is None
    assert not result.notes
    return result


def assert_overflow_is_named(model, traced, inputs, path, name, folded=None):
    """The layer's output, after any norm that is `folded` into it, passes 65,504 in the model."""
    layer, peaks = model.get_submodule(name), []

    def peak():
        watched = model.get_submodule(folded or name)
        with watched.register_forward_hook(lambda _, __, out: peaks.append(out.abs().max())):
            model(**inputs)
        return peaks[-1]

    # Export keeps a layer in float32 if its weights do not fit, or the examples show the need.
    unseen = mock.patch("vulkan_backend.exporter.find_float32_values", lambda *_: Float32Values())
    with changed(layer.weight, lambda weight: (weight * (2e5 / peak())).clamp(-6e4, 6e4)):
        assert peak() > 65504
        with unseen:
            export(traced, inputs, path, precision="fp16")
        row = compare(traced, path, inputs).first_divergence
    assert (row.module, "65,504" in row.reason) == (name, True)
