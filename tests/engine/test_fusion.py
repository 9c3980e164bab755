"""What is fused, by counting dispatches, and that fusing changes no answer."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runtime_shim.compiler.compilation import compile_launches
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import F32
from runtime_shim.debugging import profile
from runtime_shim.player.device import open_device
from serialization import InputError
from tests.comparing import assert_within
from tests.export.checks import Model, weight
from tests.harness import DEVICES, VARIANT_DEVICES, load
from tests.language import tiny
from vkpte.causal import export_causal
from vulkan_backend import export

rn = torch.randn


def shaders(program, method="forward"):
    with program.internals() as internals:
        (delegate,) = internals.interpreter(method).delegates
        return [launch.shader.partition("_")[0] for launch in delegate.compilations()[-1].launches]


def fused(folder, model, *inputs, devices=("", "unfused"), tolerance=2e-5, **options):
    """The shaders on the first of the devices. All must give the model's answer."""
    path, found = export(model, inputs, folder / "m.pte", **options).path, []
    for force in devices:
        with load(path, force) as program, torch.no_grad():
            assert_within(program.run(*inputs), model(*inputs), tolerance)
            found.append(shaders(program))
    return found[0]


def ten_of_one(m, x):
    return (F.softplus(x.sin().exp() * 3 - 1).erf().log().abs().sqrt()).atan()


def ten_of_many(m, x, *others):
    for number, other in enumerate(others):
        x = (torch.add, torch.mul, torch.maximum)[number % 3](x, other)
    return x


def ten_of_mixed_types(m, x):
    steps = ((x * 4).floor().long() % 3 + 1) * (x > 0)
    return torch.where(steps == 2, x.half().float(), steps)


@pytest.mark.parametrize(
    ("body", "others"), [(ten_of_one, 0), (ten_of_many, 10), (ten_of_mixed_types, 0)]
)
def test_ten_elementwise_operators_take_two_dispatches(body, others, tmp_path):
    inputs = [
        rn(5, 13),
        *(rn(random.Random(n).choice([(5, 13), (13,), (5, 1)])) for n in range(others)),
    ]
    devices = ["", "unfused", *DEVICES.values()]
    assert len(fused(tmp_path, Model(body), *inputs, devices=devices)) == 2
    with load(tmp_path / "m.pte", "unfused") as program:
        program.run(*inputs)
        assert len(shaders(program)) >= 10


def test_each_link_rounds_as_it_would_alone(tmp_path):
    model = Model(
        lambda m, x, y: ((x + 1e4) - 1e4, x * y - (x * y + 0), (x.half() * 3).float() + y)
    )
    assert fused(tmp_path, model, rn(99), rn(99), tolerance=0) == ["chain"] * 3


def test_a_failure_in_a_chain_names_its_own_layer(tmp_path):
    model = nn.Sequential(Model(lambda m, x: x + 1), Model(lambda m, x: x * 2**12), nn.ReLU())
    assert fused(tmp_path, model, torch.tensor([3])) == ["chain"]
    with load(tmp_path / "m.pte") as program, pytest.raises(InputError, match="layer '1'"):
        program.run([2**20])


def linears(body, *widths, bias=True):
    layers = {name: nn.Linear(32, width, bias) for name, width in zip("abc", widths, strict=False)}
    return Model(body, gain=weight(widths[0]), norm=nn.LayerNorm(32), **layers)


PATTERNS = {
    "residual and clamp": (lambda m, x: (m.a(x) + x).relu(), ["gemm"]),
    "layer scale": (lambda m, x: F.gelu(m.a(x)) * m.gain + x, ["gemm"]),
    "a result that is read twice": (lambda m, x: (y := m.a(x)) * y.sigmoid(), ["gemm"]),
    "a function that no product has": (lambda m, x: m.a(x).erf() * 2, ["gemm", "chain"]),
    "a result that is also returned": (lambda m, x: (y := m.a(x), y.relu()), ["gemm", "map"]),
    "reversed bounds": (lambda m, x: m.a(x).clamp(0.5, -0.5), ["gemm"]),
    "after a norm": (lambda m, x: F.silu(m.norm(x)) * x + m.gain, ["rows"]),
    "into a join": (
        lambda m, x: torch.cat([m.a(x), m.norm(x), x.exp()], -1),
        ["gemm", "rows", "map"],
    ),
    "into padding": (lambda m, x: F.pad(m.a(x).relu(), (0, 0, 1, 1)), ["map", "gemm"]),
    "through a transpose": (lambda m, x: (x.exp().transpose(0, 1) + 1).contiguous(), ["chain"]),
    "two views of one result": (lambda m, x: (y := x.exp()) + y.flip(-1), ["map", "map"]),
    "a broadcast result": (lambda m, x: x[0, 0].exp() + x, ["map", "map"]),
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_what_a_producer_takes_on(kind, tmp_path):
    body, expected = PATTERNS[kind]
    devices = ["", "unfused", *DEVICES.values()]
    assert fused(tmp_path, linears(body, 32), rn(2, 9, 32), devices=devices) == expected


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=["fp32", "fp16"])
def test_products_of_one_input_are_one_dispatch_in_every_variant(rows, options, tmp_path):
    model = linears(
        lambda m, x: [layer(y) for y in [x.tanh()] for layer in (m.a, m.b, m.c)], 70, 13, 33
    )
    model.b.bias = None
    names = (
        ["half", "cooperative"] if options else ["lanes", "registers", "row-subgroups", "shared"]
    )
    devices = ["", "unfused", DEVICES["least Vulkan"], *(VARIANT_DEVICES[name] for name in names)]
    found = fused(
        tmp_path,
        model,
        rn(rows, 32),
        devices=devices,
        tolerance=4e-3 if options else 2e-5,
        **options,
    )
    assert found == ["map", "gemm"]


def test_a_shared_dispatch_is_profiled_by_layer(tmp_path):
    x = rn(4, 32)
    fused(tmp_path, linears(lambda m, x: (m.a(x), m.b(x)), 48, 16), x)
    with load(tmp_path / "m.pte") as program:
        result = profile(program, [x], runs=1)
    assert [(call.module, call.flops) for call in result.calls] == [("a", 12288), ("b", 4096)]
    (dispatch,) = result.dispatches
    assert dispatch.seconds == pytest.approx(result.gpu_seconds)


def test_a_write_to_a_buffer_is_not_passed(tmp_path):
    def body(m, x):
        before = m.total.exp()
        m.total.copy_(m.total.flip(0) + x)
        return before * 2 + m.total

    model = Model(body, total=rn(70))
    export(model, (rn(70),), tmp_path / "m.pte")
    with load(tmp_path / "m.pte") as program:
        for x in rn(3, 70):
            assert_within(program.run(x), model(x))


WEIGHTS = {
    "fp32": {},
    "bf16": {},
    "fp16": {"precision": "fp16"},
    "int8": {"quantize": "int8", "cache_precision": "fp32"},
    "int4": {"quantize": "int4", "cache_precision": "fp32"},
    "int4, fp16 cache": {"quantize": "int4"},
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_llama_layer_decodes_in_nine_dispatches(kind, tmp_path):
    model = tiny.model(num_hidden_layers=3, hidden_size=64, intermediate_size=96, head_dim=16)
    model = model.to(torch.bfloat16) if kind == "bf16" else model
    export_causal(model, None, tmp_path / "m.pte", max_context=32, forward=False, **WEIGHTS[kind])
    steps = [([[5, 6, 7, 7]], [0, 1, 2, 2]), ([[8]], [3]), ([[9]], [4])]
    logits = {}
    for force in ["unfused", "", "gpu"]:
        with load(tmp_path / "m.pte", force) as program:
            logits[force] = [program.run(*step, method="decode")[0] for step in steps]
            found = shaders(program, "decode")
        attentions = [at for at, shader in enumerate(found) if shader == "attend"]
        assert (attentions[2] - attentions[1] <= 9) == (force != "unfused"), found
        # A last bit that differs may round the other way in a float16 cache.
        tolerance = {"fp16": 2e-2, "int4, fp16 cache": 2**-10}.get(kind, 1e-5)
        assert_within(logits[force], logits["unfused"], tolerance)


def test_a_missing_shader_argument_is_an_error():
    planner = Planner(DeviceProfile(open_device().limits), Worklist())
    planner.launch("multiply_add", 4, [], {"result": planner.empty([4], F32)}, count=4)
    with pytest.raises(TypeError, match="multiply_add needs the argument 'factor'"):
        compile_launches(planner, [], [])
