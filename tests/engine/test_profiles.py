"""Which profile a device gets, and that its word on subgroups is not trusted."""

import dataclasses

import pytest
import torch

from runtime_shim.limits import SUBGROUPS
from runtime_shim.player.device import device as devices
from runtime_shim.player.device import open_device
from runtime_shim.player.device.saved_choices import read_avoidance, trial_path
from runtime_shim.profiles import PROFILES, profile_for
from serialization import InputError
from tests.harness import Function, check, engine_of, load


@pytest.mark.parametrize(
    ("vendor", "driver", "name"),
    [(0x5143, 8, "adreno"), (0x13B5, 9, "mali"), (0x10005, 26, "apple"), (0x1010, 7, "baseline")],
)
def test_a_device_gets_the_profile_of_its_vendor_or_driver(vendor, driver, name):
    assert profile_for(vendor, driver, is_software=False).name == name


def test_a_profile_keeps_only_what_the_device_accelerates():
    adreno, amd = PROFILES["adreno"], PROFILES["amd"]
    assert adreno.narrowed(signed_dot=True, mixed_dot=True).dot == "mixed"
    assert adreno.narrowed(signed_dot=True, mixed_dot=False).dot == "signed"
    assert adreno.narrowed(signed_dot=False, mixed_dot=False).dot == ""
    assert amd.narrowed(signed_dot=True, mixed_dot=True) == amd
    assert amd.narrowed(signed_dot=True, mixed_dot=False).matrix_shapes == ()


def test_a_profile_can_be_forced(monkeypatch):
    monkeypatch.setenv("VKPTE_FORCE", "profile=baseline")
    assert (open_device().limits.profile.name, open_device().limits.features) == ("baseline", set())
    monkeypatch.setenv("VKPTE_FORCE", "profile=voodoo")
    with pytest.raises(InputError, match="the profiles are baseline, adreno"):
        open_device()


@pytest.mark.parametrize("is_honest", [True, False])
def test_subgroups_are_dropped_if_the_driver_misreports_their_size(
    is_honest, tmp_path, monkeypatch
):
    if SUBGROUPS not in (real := open_device().physical).limits.features:
        pytest.skip("this device has no subgroups to try")
    size = real.limits.subgroup_size * (1 if is_honest else 2)
    limits = dataclasses.replace(real.limits, subgroup_size=size, requires_subgroup_size=is_honest)
    monkeypatch.setattr(devices, "choose", lambda _: dataclasses.replace(real, limits=limits))
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path / "cache"))
    model, inputs = Function(torch.nn.functional.linear), (torch.randn(1, 999), torch.randn(9, 999))
    check(model, inputs, tmp_path / "m.pte", devices=["discrete"])
    assert trial_path(real).exists() == is_honest
    assert (SUBGROUPS in read_avoidance(real).features) != is_honest
    with load(tmp_path / "m.pte", "gpu") as program:
        assert (SUBGROUPS in engine_of(program).device.limits.features) == is_honest
