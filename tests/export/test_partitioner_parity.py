"""The partitioner puts on the GPU what `export()` does, and takes the same options."""

import copy
import zlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from executorch.exir.backend.backend_api import to_backend
from torch import nn
from torch.export import Dim

import runtime_shim
from runtime_shim.host.interpreter import torch_operators
from serialization.errors import ExportError, InputError
from serialization.model import Model as ModelFile
from tests.comparing import assert_matches, assert_within
from tests.export.checks import Model, assert_runs_like, open_pte, weight_blobs
from tests.harness import Function
from tests.operators.cases import CASES
from vulkan_backend import BACKEND_ID, VulkanPartitioner, export

rn = torch.randn


def lower(programs, partitioner):
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    edge = exir.to_edge_transform_and_lower(
        programs, partitioner=[partitioner], compile_config=config
    )
    return edge.to_executorch()


def computing(report):
    """The calls, less the views and copies that ExecuTorch's own passes add and remove."""
    moves = "clone", "alias", "view_copy", "_to_copy", "dim_order", "empty", "sym_size"
    return Counter({n: k for n, k in report.delegated.items() if not any(w in n for w in moves)})


def both_routes(folder, model, inputs, dynamic=None, **options):
    """The partitioner's file, once its report agrees with that of `export()`."""
    shapes = dynamic and (tuple(dynamic),)
    expected = export(model, inputs, folder / "m.pte", dynamic_shapes=shapes, **options)
    partitioner = VulkanPartitioner(**options)
    content = lower(torch.export.export(model, inputs, dynamic_shapes=shapes), partitioner).buffer
    # ExecuTorch takes this one apart whatever a partitioner asks.
    if "aten.hardshrink.default" not in expected.delegated:
        assert computing(partitioner.report) == computing(expected)
    assert len(partitioner.report.cpu_operators) == len(expected.cpu_operators)
    assert partitioner.report.quantised == expected.quantised
    return content


@pytest.mark.parametrize(
    "name",
    [
        n if zlib.crc32(n.encode()) % 14 == 0 else pytest.param(n, marks=pytest.mark.slow)
        for n in CASES
    ],
)
def test_the_operator_table(name, tmp_path):
    case = CASES[name]
    model = Function(case.function, case.weights)
    inputs = tuple(x.clone() if torch.is_tensor(x) else x for x in case.inputs)
    with runtime_shim.load(both_routes(tmp_path, model, inputs)) as program:
        assert_matches(program.run(*case.inputs), model(*case.inputs), case.tolerance, name)


def rotated(m, x):
    return torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)) * m.turns).flatten(1)


def halved_until_small(m, x):
    loop = torch.ops.higher_order.while_loop
    return loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (x,), ())[0]


KINDS = {
    "recurrent": lambda m, x: m.rnn(x)[0],
    "fourier": lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * 1j, 6),
    "complex weight": rotated,
    "mask": lambda m, x: (x[x > 0] * 2).sum() + x,
    "wide integers": lambda m, x: ((x * 9).long() * 6364136223846793005 % 1000).float() * x,
    "while": halved_until_small,
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_export_keeps_whole_needs_no_torch(kind, tmp_path):
    turns = torch.polar(torch.ones(3), rn(3))
    model = Model(KINDS[kind], rnn=nn.LSTM(6, 5, bidirectional=True), turns=turns)
    content = both_routes(tmp_path, model, (rn(4, 6),))
    assert not torch_operators(open_pte(content).methods["forward"])
    assert_runs_like(model, content, [(rn(4, 6),), (rn(4, 6),)])


def test_decompositions(tmp_path):
    rules = {torch.ops.aten.lgamma: lambda x: x.log()}
    content = both_routes(tmp_path, Model(lambda m, x: x.lgamma()), (rn(3),), decompositions=rules)
    assert_runs_like(torch.log, content, [(torch.rand(3),)])
    edge = exir.to_edge(torch.export.export(nn.ReLU(), (rn(3),)))
    with pytest.raises(InputError, match="only in to_edge_transform_and_lower"):
        edge.to_backend(VulkanPartitioner(decompositions=rules))


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 32)).eval()


def test_bits_and_calibration_give_the_weights_of_export(tmp_path):
    model, samples = mlp(), [(rn(8, 64),) for _ in range(8)]
    content = both_routes(tmp_path, model, samples[0], bits=5, calibration=samples)
    assert weight_blobs(content).keys() == weight_blobs(tmp_path / "m.pte").keys()
    with ModelFile(content) as file:
        assert file.metadata.int8_activations
    edge = exir.to_edge(torch.export.export(model, samples[0]))
    with pytest.raises(InputError, match="only in to_edge_transform_and_lower"):
        edge.to_backend(VulkanPartitioner(bits=5))


def test_methods_are_calibrated_by_name_and_share_their_weights():
    model, samples = mlp(), [(rn(8, 64),) for _ in range(8)]
    programs = {n: torch.export.export(model, (rn(k, 64),)) for n, k in (("a", 1), ("b", 8))}
    partitioner = VulkanPartitioner(quantize="int4", calibration={"b": samples}, exact=True)
    content = lower(programs, partitioner).buffer
    assert len(weight_blobs(content)) == 4
    assert partitioner.report.methods == ("a", "b") and partitioner.report.cost
    with ModelFile(content) as file:
        assert not file.metadata.int8_activations


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, image, gain):
        return {"scores": self.head(self.head(image).abs().lgamma()) * gain}


def test_names_a_weights_file_and_the_report(tmp_path):
    model, inputs, partitioner = Named(), (rn(3, 4), rn(4)), VulkanPartitioner(weights="shared")
    with pytest.raises(InputError, match="no report until"):
        _ = partitioner.report
    traced = torch.export.export(model, inputs, dynamic_shapes=({0: Dim("n", min=3, max=9)}, None))
    for _ in range(2):  # The report is of the last lowering alone.
        emitted = lower(copy.deepcopy(traced), partitioner)
    emitted.save(str(tmp_path / "m.pte"))
    emitted.write_tensor_data_to_file(str(tmp_path))
    assert not weight_blobs(tmp_path / "m.pte")
    assert "in 2 partitions, 1 CPU call" in str(partitioner.report)
    assert partitioner.report.weight_bytes == 80
    with runtime_shim.load(tmp_path / "m.pte") as program:
        assert [spec.name for spec in program.signature().outputs] == ["scores"]
        assert str(program.signature().inputs[0]) == "float32[3..9, 4]"
        assert_within(program.run(gain=inputs[1], image=inputs[0]), model(*inputs)["scores"])
    with ModelFile(tmp_path / "m.pte") as file:
        assert sorted(file.metadata.weights.values()) == [["head.bias"], ["head.weight"]]
        assert file.metadata.data_files == ["shared.ptd"]
    with pytest.raises(InputError, match="plain file name"):
        VulkanPartitioner(weights="../outside")


def lowered_whole(model, *inputs, dynamic=None):
    traced = torch.export.export(model, inputs, dynamic_shapes=dynamic and (tuple(dynamic),))
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    return to_backend(
        BACKEND_ID, exir.to_edge(traced, compile_config=config).exported_program(), []
    )


def test_a_whole_module_is_lowered_by_the_backends_id():
    part, x = Model(lambda m, x: F.silu(m.conv(x)), conv=nn.Conv1d(2, 2, 1)), rn(1, 2, 5)
    inner = lowered_whole(part, x)
    assert_runs_like(part, inner.buffer(), [(x,)])
    twice = Model(lambda m, x: m.inner(m.inner(x) * 2), inner=inner)
    content = exir.to_edge(torch.export.export(twice, (x,))).to_executorch().buffer
    assert_runs_like(lambda x: part(part(x) * 2), content, [(x,)])


def test_a_whole_module_must_be_right_on_the_gpu_alone():
    with pytest.raises(ExportError, match=r"aten.lgamma.default in .* cannot run on the GPU"):
        lowered_whole(Model(lambda m, x: x.lgamma()), rn(3))
    model = Model(lambda m, x: x * 2 if x.shape[0] > x.shape[1] else x * 3)
    with pytest.raises(ExportError, match="traced only for"):
        lowered_whole(model, rn(4, 3), dynamic=[dict.fromkeys((0, 1), Dim.DYNAMIC(max=9))])
