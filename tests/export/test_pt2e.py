"""Models that PT2E or torchao has quantised, against their converted eager form."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim
from torchao import quantization as ao
from torchao.quantization.linear_quant_modules import Int8DynActInt4WeightQuantizer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

from runtime_shim.host.cpu_torch import TorchKernel
from serialization import ExportError
from serialization.dtypes import ScalarType
from serialization.vk.operator_names import canonical_name
from tests import harness
from tests.export.checks import Model, graphs, open_pte, weight_blobs
from vulkan_backend import VulkanPartitioner, export

Q4, Q8 = "et_vk.linear_q4gsw.default", "aten._weight_int8pack_mm.default"
CONVOLUTION = "convolution_quantized.default"
FLOAT_LAYERS = {"aten.linear.default", "aten.addmm.default", "aten.convolution.default"}
OPS = torch.ops.quantized_decomposed
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def xnnpack(**options):
    config = xnnpack_quantizer.get_symmetric_quantization_config(**options)
    return xnnpack_quantizer.XNNPACKQuantizer().set_global(config)


def vulkan(**options):
    config = vulkan_quantizer.get_symmetric_quantization_config(**options)
    return vulkan_quantizer.VulkanQuantizer().set_global(config)


def converted(model, inputs, quantizer, shapes=None, **options):
    traced = torch.export.export(model.eval(), inputs, dynamic_shapes=shapes)
    prepared = prepare_pt2e(traced.module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared, **options)


def by_export(model, inputs, path, shapes=None):
    report = export(model, inputs, path, dynamic_shapes=shapes)
    assert (report.cpu_operators, report.notes) == ((), ())


def by_partitioner(model, inputs, path, shapes=None):
    traced = torch.export.export(model, inputs, dynamic_shapes=shapes)
    edge = to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def by_to_backend(model, inputs, path, shapes=None):
    edge = to_edge(torch.export.export(model, inputs, dynamic_shapes=shapes))
    path.write_bytes(edge.to_backend(VulkanPartitioner()).to_executorch().buffer)


def calls_in(path):
    """The calls of a file that is one delegate and nothing else."""
    (graph,) = graphs(path)
    assert not open_pte(path).methods["forward"].operators
    return [canonical_name(call.name) for call in graph.chain]


def stored_bytes(path):
    return sum(blob.size for blob in weight_blobs(path).values())


def output_step(model):
    """The scale of a static model's output."""
    (last,) = model.graph.output_node().all_input_nodes
    assert last.target is OPS.dequantize_per_tensor.default
    return last.args[1]


def assert_agrees(path, model, calls, step=0.0, devices=("native",)):
    """A sum that lands on the edge between two codes may go either way, but few do."""
    for device in devices:
        with harness.load(path, harness.DEVICES[device]) as program, torch.no_grad():
            for inputs in calls:
                (got,), want = program.run(*inputs), model(*inputs).numpy()
                assert got.shape == want.shape
                errors, noise = np.abs(got - want), 1e-5 * np.abs(want).max()
                assert errors.max() <= step + noise
                assert np.mean(errors > noise) <= 0.02


def network():
    """It averages nine codes. The mean of an even number is often exactly between two."""

    def forward(m, x):
        x = m.stem(x)
        x = torch.relu(m.depthwise(x) + x)
        x = torch.cat([m.pool(x), m.pool(x * m.gate(x))], 1)
        return m.head(nn.functional.adaptive_avg_pool2d(m.grouped(x), (1, 1)).flatten(1))

    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    stem[1].running_var.uniform_(0.5, 2)
    return Model(
        forward,
        stem=stem,
        depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16),
        gate=nn.Conv2d(16, 16, 1),
        pool=nn.MaxPool2d(2),
        grouped=nn.Conv2d(32, 64, 3, groups=2),
        head=nn.Linear(64, 100),
    )


@pytest.mark.parametrize(
    ("route", "per_channel"),
    [(by_export, False), (by_partitioner, True), pytest.param(by_export, True, marks=slow)],
)
def test_a_static_network(route, per_channel, tmp_path):
    path, inputs, original = tmp_path / "m.pte", (torch.randn(2, 3, 10, 10),), network()
    size = sum(p.nbytes for p in original.parameters())
    model = converted(original, inputs, xnnpack(is_per_channel=per_channel))
    route(model, inputs, path)
    calls = calls_in(path)
    assert (calls.count(CONVOLUTION), calls.count(Q8)) == (4, 1)
    assert stored_bytes(path) < 0.3 * size
    assert_agrees(path, model, [inputs, (3 * torch.randn(2, 3, 10, 10),)], output_step(model))


@pytest.mark.parametrize(
    ("axis", "zero", "call"), [(1, 128, CONVOLUTION), (0, 128, None), (1, 3, None)]
)
def test_a_transposed_convolution_with_groups(axis, zero, call, tmp_path):
    """Scales along its inputs, or codes that centring takes past a byte, are left to the run."""

    def forward(x, codes, scales, zeros):
        weight = OPS.dequantize_per_channel(codes, scales, zeros, axis, 0, 255, torch.uint8)
        return nn.functional.conv_transpose2d(x, weight, None, 2, 1, groups=2)

    codes = torch.randint(256, (48, 48, 3, 3), dtype=torch.uint8)
    model = harness.Function(forward, (codes, torch.rand(48), torch.full((48,), zero)))
    path = tmp_path / "m.pte"
    report = harness.check(model, (torch.randn(1, 48, 3, 2),), path, devices=["native"])
    assert calls_in(path)[-1] == (call or "aten.convolution.default")
    assert report.weight_bytes < 1.05 * codes.numel()


LINEAR = {
    "vulkan weights": (vulkan, {}, Q8),
    "vulkan dynamic": (vulkan, {"is_dynamic": True}, Q8),
    "vulkan dynamic int4": (vulkan, {"is_dynamic": True, "weight_bits": 4}, Q4),
    "xnnpack dynamic": (xnnpack, {"is_dynamic": True}, Q8),
    "xnnpack dynamic per channel": (xnnpack, {"is_dynamic": True, "is_per_channel": True}, Q8),
}


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("vulkan weights", by_to_backend),
        ("vulkan dynamic", by_partitioner),
        ("vulkan dynamic int4", by_export),
        ("xnnpack dynamic", by_export),
        ("xnnpack dynamic per channel", by_export),
    ],
)
def test_a_linear_layer_of_any_length(kind, route, tmp_path):
    make, options, call = LINEAR[kind]
    path, inputs = tmp_path / "m.pte", (torch.randn(2, 5, 32),)
    shapes = ({1: Dim("n", max=40)},)
    model = converted(nn.Linear(32, 24), inputs, make(**options), shapes)
    route(model, inputs, path, shapes)
    assert call in calls_in(path) and FLOAT_LAYERS.isdisjoint(calls_in(path))
    later = torch.rand(2, 40, 32), torch.zeros(2, 2, 32)
    assert_agrees(path, model, [inputs, *((x,) for x in later)])


def test_weights_that_the_model_quantises_on_every_call(tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.randn(3, 32),)
    model = converted(nn.Linear(32, 24, bias=False), inputs, vulkan(), fold_quantize=False)
    by_export(model, inputs, path)
    assert (calls_in(path), stored_bytes(path)) == ([Q8], 32 * 24 + 4 * 24)
    assert_agrees(path, model, [inputs])


@pytest.mark.parametrize("route", [by_export, by_partitioner])
def test_an_embedding_dequantises_only_its_rows(route, tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.tensor([[0, 99, 7]]),)
    shapes = ({1: Dim("n", max=8)},)
    model = converted(nn.Embedding(100, 62), inputs, EmbeddingQuantizer(), shapes)
    route(model, inputs, path, shapes)
    assert calls_in(path)[0] == "aten.embedding.default"
    assert stored_bytes(path) == 100 * (62 + 4 + 4)
    assert_agrees(path, model, [inputs, (torch.tensor([[5, 5, 98, 1, 2]]),)])


def int8_activations_int4_weights(model):
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    return model


@pytest.mark.parametrize(
    ("quantise", "route"),
    [
        (int8_activations_int4_weights, by_export),
        (int8_activations_int4_weights, by_partitioner),
        (Int8DynActInt4WeightQuantizer(groupsize=32).quantize, by_export),
    ],
)
def test_8da4w(quantise, route, tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.randn(2, 5, 64),)
    model = quantise(nn.Sequential(nn.Linear(64, 24, bias=False))).eval()
    route(model, inputs, path, ({1: Dim("n", max=40)},))
    assert Q4 in calls_in(path)
    assert stored_bytes(path) == 24 * (32 + 2 * 4)
    later = torch.randn(2, 40, 64), 1e-7 * torch.randn(2, 2, 64), torch.zeros(2, 2, 64)
    devices = ["native", "least Vulkan"] if route is by_export else ["native"]
    assert_agrees(path, model, [inputs, *((x,) for x in later)], devices=devices)


def per_channel(x, scales, zeros):
    codes = OPS.quantize_per_channel(x, scales, zeros, 1, 0, 255, torch.uint8)
    return OPS.dequantize_per_channel(codes, scales, zeros, 1, 0, 255, torch.uint8)


def symmetric(x, *_):
    scale, zero = OPS.choose_qparams_symmetric.tensor(x, -127, 127, 1e-5, torch.int8)
    codes = OPS.quantize_per_tensor.tensor(x, scale, zero, -127, 127, torch.int8)
    return OPS.dequantize_per_tensor.tensor(codes, scale, zero, -127, 127, torch.int8)


def per_token(x, *_):
    scales, zeros = OPS.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = OPS.quantize_per_token(x, scales, zeros, -128, 127, torch.int8)
    return OPS.dequantize_per_token(codes, scales, zeros, -128, 127, torch.int8, torch.float32)


def per_group(x, scales, zeros):
    codes, parameters = (x * 9).to(torch.int8), (scales.view(4, 2), zeros.view(4, 2))
    return OPS.dequantize_per_channel_group(
        codes, *parameters, -128, 127, torch.int8, 4, torch.float32
    )


@pytest.mark.parametrize("function", [per_channel, symmetric, per_token, per_group])
def test_the_other_operators_on_activations(function, tmp_path):
    weights = torch.rand(8) / 20 + 0.01, torch.randint(100, 128, (8,))
    model = harness.Function(function, weights)
    harness.check(model, (torch.randn(4, 8),), tmp_path / "m.pte", devices=["native"])


def test_half_precision_keeps_what_is_quantised_exact(tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.randn(4, 32),)
    model = converted(nn.Linear(32, 300), inputs, xnnpack(is_per_channel=True))
    export(model, inputs, path, precision="fp16")
    with harness.load(path) as program, torch.no_grad():
        error = np.abs(program.run(*inputs)[0] - model(*inputs).numpy())
    assert error.max() <= 1.1 * output_step(model)


def test_the_stock_target_takes_quantised_weights(tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.randn(3, 32),)
    model = converted(nn.Linear(32, 24), inputs, vulkan())
    report = export(model, inputs, path, target="stock")
    assert report.stock.runs and Q8 in report.delegated and not report.cpu_operators
    assert_agrees(path, model, [inputs])


@pytest.mark.parametrize("target", ["shim", "stock"])
def test_a_convolution_with_torchaos_weights(target, tmp_path):
    path, inputs = tmp_path / "m.pte", (torch.randn(1, 8, 4, 4),)
    model = nn.Sequential(nn.Conv2d(8, 4, 1)).eval()
    config = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
    ao.quantize_(model, config, lambda module, _: isinstance(module, nn.Conv2d))
    report = export(model, inputs, path, target=target)
    assert (CONVOLUTION in calls_in(path)) == (target == "shim")
    assert any("keep float weights" in note for note in report.notes) == (target == "stock")
    assert_agrees(path, model, [inputs])


def test_an_out_variant_runs_as_its_functional_operator():
    values = dict(enumerate([np.array([-1, 0, 254], np.float32), -128, 127, 1e-5, ScalarType.int8]))
    kernel = TorchKernel("quantized_decomposed::choose_qparams.Tensor_out")
    kernel(range(8), values.__getitem__, None, values.__setitem__)
    assert (values[5].item(), values[6].item()) == (1.0, -127)
    values[1] = 500  # ExecuTorch's own kernel would end the process.
    with pytest.raises(AssertionError, match="must include 0"):
        kernel(range(8), values.__getitem__, None, values.__setitem__)


ON_THE_CPU = """
import sys, numpy as np, torch, runtime_shim
import executorch.kernels.quantized
from tests.export.test_pt2e import converted, export, xnnpack

x = torch.randn(2, 3, 32)
for options in {}, {"is_dynamic": True, "is_per_channel": True}:
    model = converted(torch.nn.Linear(32, 8), (x,), xnnpack(**options))
    assert export(model, (x,), sys.argv[1], target="stock").cpu_operators
    with runtime_shim.load(sys.argv[1]) as program:
        np.testing.assert_allclose(program.run(x)[0], model(x).detach(), atol=1e-5)
"""


@slow
def test_executorchs_cpu_kernels_never_end_the_process(tmp_path):
    """In a process of its own, since importing them changes what every later export can write."""
    command = [sys.executable, "-c", ON_THE_CPU, tmp_path / "m.pte"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def test_the_stock_target_refuses_quantised_activations(tmp_path, monkeypatch):
    # As it is without ExecuTorch's quantised CPU kernels, which another test may have imported.
    monkeypatch.setattr("vulkan_backend.compat.executorch_api.can_emit", lambda op: False)
    inputs = (torch.randn(3, 32),)
    model = converted(nn.Linear(32, 24), inputs, xnnpack())
    with pytest.raises(ExportError, match=r"quantize_per_tensor.*for the stock runtime"):
        export(model, inputs, tmp_path / "m.pte", target="stock")
