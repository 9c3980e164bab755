"""The operator table from C: the same bytes as from Python's player."""

import contextlib
import dataclasses
import zlib

import numpy as np
import pytest
import torch

import vulkan_backend
from runtime_shim.ahead_of_time import compile_entries, compile_model
from runtime_shim.ahead_of_time.entries import Entries
from serialization import UnsupportedError
from serialization.model import Model
from tests.harness import Function, load
from tests.native.building import assert_same_bytes
from tests.operators.cases import CASES

# Each has Python's setting, and the C player's options.
WAYS = {
    "baseline": ("profile=baseline", []),
    "staging": ("profile=baseline", ["--force", "staging"]),
    "device": ("", ["--force", "noncoherent"]),
    "card": ("gpu", ["--profile", "amd"]),
}


def compare(name, ways, play):
    case, model, plan = CASES[name], play.folder / "m.pte", play.folder / "m.plan"
    vulkan_backend.export(Function(case.function, case.weights), case.inputs, model)
    for force, options in map(WAYS.get, ways):
        with load(model, force) as program, program.internals() as internals:
            expected = program.run(*case.inputs)
            inputs = [x for x in internals.bind("forward", case.inputs, {}) if hasattr(x, "shape")]
            limits = dataclasses.replace(internals.engine.player.limits, alignment=256)
        if any(each.dtype.kind == "V" for each in (*inputs, *expected)):
            pytest.skip("a .npy file cannot hold bfloat16")
        if limits.profile.name == "baseline":
            compile_model(model, plan, profiles=[])
        else:
            with Model(model) as opened:
                (entries := Entries(opened)).add_methods([])
                plan.write_bytes(compile_entries(entries, [limits])[0])
        found = play(model, plan, inputs, *options, outputs=len(expected))
        assert_same_bytes(found, list(map(np.asarray, expected)))


@pytest.mark.parametrize("name", [name for name in CASES if zlib.crc32(name.encode()) % 12 == 0])
def test_a_sample(name, play):
    compare(name, [[*WAYS][zlib.crc32(name.encode()) // 12 % len(WAYS)]], play)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_case(name, play):
    returns_its_input = name == "_to_copy-1"
    refusal = pytest.raises(UnsupportedError, match="goes round its delegate")
    with refusal if returns_its_input else contextlib.nullcontext():
        compare(name, ["baseline", [*WAYS][1 + zlib.crc32(name.encode()) % 3]], play)


def test_random_numbers_are_pythons_for_a_seed_and_new_without_one(play):
    model, plan, x = play.folder / "m.pte", play.folder / "m.plan", torch.zeros(300)
    vulkan_backend.export(
        Function(lambda x: (x + torch.rand(300), torch.randn_like(x))), (x,), model
    )
    compile_model(model, plan, profiles=[])
    with load(model, "profile=baseline", seed=2**63 + 7) as program:
        expected = program.run(x)
    assert_same_bytes(play(model, plan, [x], "--seed", str(2**63 + 7), outputs=2), expected)
    first, second = (play(model, plan, [x], outputs=2)[1] for _ in range(2))
    assert not (first == second).any()
    assert "--seed takes a number" in play.error(model, plan, [x], "--seed", "-1")
