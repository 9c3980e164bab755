"""What is written for ExecuTorch's C++ runtime, and what is said about it. No device is needed."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge_ops
from torch import nn

from serialization import ExportError, InputError, UnsupportedError
from serialization.stock.rules import TEXTURE
from serialization.vk.graph import VkDataType, VkTensor
from tests.export.checks import Model, graphs, open_pte
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn
aten = torch.ops.aten


def names(source):
    return [call.name for graph in graphs(source) for call in graph.chain]


def tensors(source):
    values = (value for graph in graphs(source) for value in graph.values)
    return [value for value in values if isinstance(value, VkTensor)]


def lowered(model, inputs, *args, **options):
    program = torch.export.export(model.eval(), inputs)
    partitioner = VulkanPartitioner(*args, **options)
    return to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer


def test_the_default_target_prefixes_the_forms_that_cpp_gets_wrong(tmp_path):
    model = Model(lambda _, x, y: (x * y, torch.div(x, y, rounding_mode="trunc"), x.erf()))
    report = export(model, (rn(3), rn(3)), tmp_path / "m.pte")
    expected = ["aten.mul.Tensor", "vkpte.aten.div.Tensor_mode", "vkpte.aten.erf.default"]
    assert names(report.path) == expected
    assert not report.stock.runs
    line = "  stops: vkpte.aten.div.Tensor_mode in forward: it always rounds down"
    assert line in report.stock.lines()
    assert [calls.operator for calls in report.stock.stops] == expected[1:]


def test_a_default_file_in_right_forms_runs_as_it_is(tmp_path):
    report = export(nn.Linear(3, 4), (rn(2, 3),), tmp_path / "m.pte")
    assert report.stock.runs
    assert "can run it" in str(report)


def test_a_missing_cpu_kernel_is_in_the_verdict(tmp_path):
    report = export(Model(lambda _, x: x.lgamma()), (rn(3),), tmp_path / "m.pte", target="stock")
    (stop,) = report.stock.stops
    assert (stop.operator, stop.reason) == (
        "aten::lgamma.out",
        "the runtime has no such CPU kernel",
    )


def test_fast_math_reports_what_differs(tmp_path):
    options = {"target": "stock", "fast_math": True}
    report = export(nn.GELU(), (rn(3),), tmp_path / "m.pte", **options)
    assert names(report.path) == ["aten.gelu.default"]
    assert "differs: aten.gelu.default in forward: it always uses the tanh form" in str(report)


def test_tensors_share_memory_only_when_their_lives_do_not_overlap(tmp_path):
    def body(m, x):
        for _ in range(4):
            x = x + m.conv(x).sigmoid().transpose(2, 3)
        return x

    model = Model(body, conv=nn.Conv2d(4, 4, 1))
    (graph,) = graphs(export(model, (rn(1, 4, 5, 5),), tmp_path / "m.pte", target="stock").path)
    lives = {}
    for position, call in enumerate(graph.chain):
        for index in call.args:
            if isinstance(value := graph.values[index], VkTensor) and value.mem_obj_id >= 0:
                lives.setdefault(value.mem_obj_id, {}).setdefault(index, []).append(position)
    assert len(lives) <= 5 < 20 < sum(map(len, lives.values()))
    for users in lives.values():
        spans = sorted(users.values())
        assert all(a[-1] < b[0] for a, b in pairwise(spans))
        assert len({graph.values[index].storage_type for index in users}) == 1


def test_methods_cannot_share_a_buffer_on_cpp(tmp_path):
    total = torch.zeros(3)
    methods = {
        "push": Model(lambda m, x: m.total.add_(x) + 1, total=total),
        "peek": Model(lambda m, x: m.total + x, total=total),
    }
    with pytest.raises(ExportError, match="'push' and 'peek' share the mutable buffer 'total'"):
        export(methods, dict.fromkeys(methods, (rn(3),)), tmp_path / "m.pte", target="stock")


def test_an_integer_constant_past_32_bits_is_an_error(tmp_path):
    model = Model(lambda m, x: x + m.big, big=torch.tensor([2**40]))
    with pytest.raises(ExportError, match="does not fit int32"):
        export(model, (torch.arange(3),), tmp_path / "m.pte", target="stock")


def mixed():
    return Model(lambda m, x: F.silu(m.layer(x)).exp() * (x > 0), layer=nn.Linear(32, 32))


@pytest.mark.parametrize(
    "options, on_cpu",
    [
        ({"operator_blocklist": [edge_ops.edge.aten.exp.default]}, {"exp"}),
        ({"operator_blocklist": [aten.linear.default]}, {"addmm", "permute_copy"}),
        ({"operator_blocklist": ["aten.exp.default"], "target": "stock"}, {"exp"}),
        (
            {"operator_allowlist": [aten.linear.default, aten.silu.default, aten.mul.Tensor]},
            {"exp", "gt", "_to_dim_order_copy"},
        ),
        ({"compile_options": {"skip_bool_tensors": True}}, {"gt", "_to_dim_order_copy"}),
        ({"compile_options": {"buffer_limit": 100}}, {"addmm", "permute_copy"}),
    ],
)
def test_options_keep_operators_on_the_cpu(options, on_cpu):
    operators = open_pte(lowered(mixed(), (rn(2, 32),), **options)).methods["forward"].operators
    assert {name.split("::")[1].split(".")[0] for name in operators} == on_cpu


def test_compile_options_may_come_first_as_in_executorch():
    content = lowered(mixed(), (rn(2, 32),), {"force_fp16": True, "require_dynamic_shapes": True})
    assert VkDataType.FLOAT16 in {tensor.datatype for tensor in tensors(content)}


def test_texture_limits_and_memory_planning():
    model, inputs = nn.Conv2d(4, 4, 3), (rn(1, 4, 9, 9),)
    usual = tensors(lowered(model, inputs, target="stock"))
    options = {"texture_limits": (8, 8, 8), "skip_memory_planning": True}
    limited = tensors(lowered(model, inputs, options, target="stock"))
    assert any(t.storage_type == TEXTURE and t.mem_obj_id >= 0 for t in usual)
    assert not any(t.storage_type == TEXTURE or t.mem_obj_id >= 0 for t in limited)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"compile_options": {"storage_type_override": 1}}, UnsupportedError, "storage_type_ov"),
        ({"compile_options": {"downcast_64_bit": False}}, UnsupportedError, "32 bits"),
        ({"compile_options": {"force_fp16": "no"}}, InputError, "True or False"),
        ({"compile_options": {"texture_limits": 4096}}, InputError, "three positive"),
        ({"compile_options": {"buffer_limit": 0}}, InputError, "positive number"),
        ({"compile_options": ["force_fp16"]}, InputError, "give a dict"),
        ({"operator_blocklist": ["aten.ad.Tensor"]}, InputError, "no operator overload"),
        ({"operator_allowlist": [aten.add]}, InputError, "no operator overload"),
        ({"operator_blocklist": "aten.add.Tensor"}, InputError, "give a list"),
        ({"target": "phone"}, InputError, "'shim' or 'stock'"),
        ({"fast_math": True}, InputError, "target='stock'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        VulkanPartitioner(**options)
