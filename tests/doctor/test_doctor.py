"""`vkpte doctor` on a sound driver, and on one with a planted fault."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vulkan_backend
from runtime_shim.compiler.shaders import manifest
from runtime_shim.limits import DOT, SUBGROUPS
from runtime_shim.player.device import device as devices
from runtime_shim.player.device import open_device
from runtime_shim.player.device.saved_choices import Avoidance, avoidance_path, write_avoidance
from runtime_shim.player.player import Player
from serialization import DeviceLostError, FileError
from tests.comparing import assert_matches
from tests.harness import Function, changed_pipelines, compilation_of, load
from vkpte.doctor import report, speed
from vkpte.doctor.case import Case
from vkpte.doctor.checks import CHECKS

_ADD, _SUBTRACT = (5 << 16 | opcode for opcode in (129, 131))  # OpFAdd and OpFSub.


@pytest.fixture(autouse=True)
def _own_devices_and_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(devices, "_open", opened := {})
    yield
    for device in opened.values():
        device.close()


@pytest.fixture
def plant():
    """Makes the named shaders subtract where they should add."""
    wrong = set()

    def subtracting(pipeline):
        words = np.frombuffer(pipeline.code, np.uint32)
        code = np.where((words == _ADD) & (pipeline.shader in wrong), np.uint32(_SUBTRACT), words)
        return {"code": code.tobytes()}

    def planted(*shaders):
        wrong.clear()
        wrong.update(shaders)

    with changed_pipelines(subtracting):
        yield planted


def keep_only(monkeypatch, *names):
    tasks = [task for task in CHECKS if task.name in names]
    assert len(tasks) == len(names)
    monkeypatch.setattr(report, "CHECKS", tasks)


def matmuls_of(path, model, x, force=""):
    """Of a new load, once its answer has been found right."""
    with load(path, force) as program:
        assert_matches(program.run(x), model(x))
        return [matmul for _, matmul in compilation_of(program).matmuls]


def test_a_wrong_variant_is_reported_then_avoided_until_it_is_forgotten(
    vkpte, plant, monkeypatch, tmp_path
):
    keep_only(monkeypatch, "linear, 133x160 float32 by float32")
    model, x = torch.nn.Linear(160, 139), torch.randn(133, 160)
    path = vulkan_backend.export(model, (x,), tmp_path / "m.pte").path
    (product,) = matmuls_of(path, model, x)
    plant(product.variant.shader)
    with pytest.raises(AssertionError):
        matmuls_of(path, model, x)

    result = vkpte("doctor", "--no-speed")
    assert result.status == 1
    assert f"as {product.variant.name}): " in result.out
    assert "vkpte doctor --forget" in result.out
    (other,) = matmuls_of(path, model, x)
    assert other.variant.shader != product.variant.shader
    assert open_device().limits.features == open_device(avoiding=False).limits.features

    assert vkpte("doctor", "--forget").status == 0
    with pytest.raises(AssertionError):
        matmuls_of(path, model, x)


def test_the_feature_of_a_wrong_kernel_is_dropped_until_it_is_right(
    vkpte, plant, monkeypatch, tmp_path
):
    if SUBGROUPS not in open_device().limits.features:
        pytest.skip("the device has no subgroups of a known size")
    keep_only(monkeypatch, "softmax")
    model, x = Function(lambda x: x.softmax(-1)), torch.randn(5, 777)
    path = vulkan_backend.export(model, (x,), tmp_path / "m.pte").path
    plant(*(name for name, shader in manifest().items() if shader.subgroups))
    with pytest.raises(AssertionError):
        matmuls_of(path, model, x, "gpu")

    result = vkpte("doctor", "--no-speed", "--json")
    found = json.loads(result.out)
    assert (result.status, found["healthy"]) == (1, False)
    assert SUBGROUPS in found["avoided"]["features"]
    assert all(check["remedy"] for check in found["checks"] if check["fault"])
    matmuls_of(path, model, x, "gpu")

    plant()
    assert vkpte("doctor", "--no-speed", "--only", "rows", "--json").json["avoided"]["features"]
    assert not vkpte("doctor", "--no-speed", "--json").json["avoided"]["features"]
    assert SUBGROUPS in open_device().limits.features


def test_a_fault_that_nothing_avoids_costs_no_kernel(vkpte, plant, monkeypatch):
    keep_only(monkeypatch, "chain")
    plant(*manifest())
    result = vkpte("doctor", "--no-speed")
    assert (result.status, "Nothing avoids it." in result.out) == (1, True)
    assert not avoidance_path(open_device().physical).exists()


def test_a_lost_device_is_a_finding_and_the_checks_go_on(vkpte, monkeypatch):
    keep_only(monkeypatch, "exp", "log")
    run = Player.run

    def lose_once(player, *_):
        monkeypatch.setattr(Player, "run", run)
        player.device.queue.lost = True
        raise DeviceLostError("the device was lost")

    monkeypatch.setattr(Player, "run", lose_once)
    checks = json.loads(vkpte("doctor", "--no-speed", "--json").out)["checks"]
    assert {check["check"]: check["fault"] for check in checks} == {
        "exp": "the device was lost",
        "log": "",
    }


def test_speeds_are_held_against_the_devices_ceilings(vkpte, monkeypatch):
    monkeypatch.setattr(speed, "_stream_bytes", lambda _: 1 << 20)
    speeds = vkpte("doctor", "--only", "stores", "--json").json["speed"]
    (rate,) = speeds["rates"]
    assert rate["bytes_per_second"] * rate["seconds"] == pytest.approx(16 * 4096 * 6)
    share = rate["bytes_per_second"] / speeds["bytes_per_second"]
    assert (rate["limit"], rate["limit_share"]) == ("bandwidth", share)


@pytest.mark.parametrize(
    ("kind", "gibibytes", "width", "inner"),
    [
        ("software", 16, 576, 1536),
        ("integrated", 16, 2048, 8192),
        ("integrated", 0.5, 576, 1536),
        ("discrete", 8, 4096, 14336),
        ("discrete", 2, 2048, 8192),
    ],
)
def test_the_timed_products_are_those_of_a_llama_that_suits_the_device(
    kind, gibibytes, width, inner
):
    info = SimpleNamespace(kind=kind, memory_bytes=int(gibibytes * 2**30))
    device = SimpleNamespace(info=info, limits=SimpleNamespace(max_allocation_bytes=2**30))
    assert {task.arguments[:4] for task in speed._tasks(device)} >= {
        (tokens, *sizes, weights)
        for tokens in (1, 8, 128, 512)
        for sizes in ((inner, width), (width, inner))
        for weights in ("float32", "4-bit blocks")
    }


@pytest.mark.parametrize(("profile", "rounds"), [("cpu", False), ("mali", True)])
def test_int8_inputs_are_timed_where_the_device_would_use_them(monkeypatch, profile, rounds):
    monkeypatch.setenv("VKPTE_FORCE", f"profile={profile}")
    if rounds and DOT not in open_device().limits.features:
        pytest.skip("the device has no integer dot products")
    monkeypatch.setattr(speed, "_LLAMAS", ((64, 96),))
    monkeypatch.setattr(speed, "_stream_bytes", lambda _: 1 << 20)
    floats, blocks = (f"linear, 128x96x64 {weights}" for weights in ("float32", "4-bit blocks"))
    tasks = [task for task in speed._tasks(open_device()) if task.name in (floats, blocks)]
    monkeypatch.setattr(speed, "_tasks", lambda _: tasks)

    rates = speed.measure(None, ["products"], lambda *_: None).rates
    expected = {floats: False, blocks: False} | ({f"{blocks}, int8 input": True} if rounds else {})
    assert {rate.work: "round_rows" in rate.shaders for rate in rates} == expected
    for rate in rates:
        assert rate.flops_per_second * rate.seconds == pytest.approx(2 * 128 * 96 * 64)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.001])
def test_one_stray_value_is_a_fault(value):
    case = Case(0)
    case.expect(case.input(np.ones(9, np.float32)), lambda: np.ones(9))
    assert not case.fault([np.ones(9)])
    assert case.fault([np.array([1] * 8 + [value])]).startswith("1 of 9 values are wrong; [8]")


@pytest.mark.parametrize("content", ["{", "[]", '{"variants": "row", "features": []}'])
def test_a_damaged_record_stops_loads_until_the_doctor_runs(vkpte, monkeypatch, content):
    keep_only(monkeypatch, "exp")
    physical = open_device().physical
    write_avoidance(physical, Avoidance(frozenset({"a variant of a later release"})))
    open_device()
    avoidance_path(physical).write_text(content)
    with pytest.raises(FileError, match="run `vkpte doctor` again"):
        open_device()
    assert vkpte("doctor", "--no-speed").status == 0
    open_device()


def test_an_unknown_family_is_refused(vkpte):
    result = vkpte("doctor", "--only", "liver")
    assert (result.status, "no family is named 'liver'; they are " in result.err) == (1, True)
