"""Weights are lazy, shared by content, checked, and streamed under a budget."""

import gc
import os

import numpy as np
import pytest
import torch
from torch import nn

import vulkan_backend
from serialization import FileError, InputError, IntegrityError
from tests.comparing import assert_matches
from tests.harness import DEVICES, flip_a_bit, load

WIDTH, LAYERS = 256, 8
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
X = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(0))


def mlp(seed=0, layers=LAYERS):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))).requires_grad_(False)


@pytest.fixture
def path(tmp_path):
    vulkan_backend.export(mlp(), (X,), tmp_path / "m.pte")
    return tmp_path / "m.pte"


def test_load_reads_no_weight_and_a_run_reads_each_once(path):
    with load(path) as program:
        program.prepare()
        assert program.stats.weight_bytes_read == program.stats.weight_bytes == 0
        program.run(X)
        first = program.stats
        assert first.weight_bytes_read == first.weight_bytes == LAYERS * LAYER_BYTES
        program.run(X)
        again = program.stats
        assert (again.weight_bytes_read, again.recordings, again.allocations, again.pipelines) == (
            (first.weight_bytes_read, first.recordings, first.allocations, first.pipelines)
        )
        assert first.activation_bytes == 2 * X.nbytes  # Whatever the depth.


def test_a_large_weight_is_checked_while_it_is_packed(tmp_path):
    model, x, path = nn.Linear(1024, 1100, bias=False), torch.randn(1, 1024), tmp_path / "m.pte"
    vulkan_backend.export(model, (x,), path)
    with load(path) as program:
        assert_matches(program.run(x), model(x))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    with load(content) as program, pytest.raises(IntegrityError, match="'weight'"):
        program.run(x)


def test_a_method_that_never_runs_loads_nothing(tmp_path):
    models = {"small": mlp(1, 1), "large": mlp(2)}
    vulkan_backend.export(models, dict.fromkeys(models, (X,)), tmp_path / "m.pte")
    with load(tmp_path / "m.pte") as program:
        assert_matches(program.run(X, method="small"), models["small"](X))
        assert program.stats.weight_bytes_read == LAYER_BYTES


def test_programs_hold_a_shared_backbone_once_until_the_last_closes(path, tmp_path):
    tuned = nn.Sequential(*mlp()[:-1], *mlp(1, 1))
    vulkan_backend.export(tuned, (X,), tmp_path / "tuned.pte")
    gc.collect()
    with load(path) as observer, load(path) as first, load(tmp_path / "tuned.pte") as second:
        idle = observer.stats.device_bytes
        first.run(X)
        second.run(X)
        assert second.stats.weight_bytes_read == LAYER_BYTES
        assert (observer.stats.device_bytes - idle) // LAYER_BYTES == LAYERS + 1
        first.close()
        assert (observer.stats.device_bytes - idle) // LAYER_BYTES == LAYERS
        assert_matches(second.run(X), tuned(X))
        second.close()
        assert observer.stats.device_bytes <= idle


def test_a_tied_embedding_and_head_are_resident_once(tmp_path):
    model = nn.Sequential(nn.Embedding(320, 24), nn.Linear(24, 320, bias=False))
    model[1].weight = model[0].weight
    ids = torch.tensor([319, 0, 17])
    vulkan_backend.export(model.eval(), (ids,), tmp_path / "m.pte")
    with load(tmp_path / "m.pte") as program:
        assert_matches(program.run(ids), model(ids))
        assert program.stats.weight_bytes == model[0].weight.nbytes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", [LAYER_BYTES * 3 // 4, LAYER_BYTES * 4])
def test_a_budget_is_kept_and_changes_no_bit(path, device, budget):
    with load(path, DEVICES[device]) as program:
        (expected,) = program.run(X)
    with load(path, DEVICES[device], memory_budget=budget) as program:
        program.prepack()
        for _ in range(3):
            before = program.stats.weight_bytes_read
            np.testing.assert_array_equal(program.run(X)[0], expected)
            assert program.stats.weight_bytes <= budget
        # Evicting the least recently used would read everything again on each run.
        assert program.stats.weight_bytes_read - before <= LAYERS * LAYER_BYTES - budget // 2


@pytest.mark.parametrize("target", ["shim", "stock"])
def test_scales_are_cut_by_column_with_their_codes(target, tmp_path):
    """A stock file stores them by group, so a part of the columns is many ranges of the file."""
    model, x = nn.Linear(512, 3004, bias=False), torch.randn(1, 512)
    options = {"quantize": "int4", "group_size": 8, "target": target}
    vulkan_backend.export(model, (x,), tmp_path / "m.pte", **options)
    with load(tmp_path / "m.pte") as program:
        (expected,) = program.run(x)
    with load(tmp_path / "m.pte", memory_budget=1 << 19) as program:
        np.testing.assert_array_equal(program.run(x)[0], expected)
        assert program.stats.weight_bytes <= 1 << 19


def test_a_budget_passes_to_the_method_in_use(tmp_path):
    models = {"old": mlp(1, 3), "new": mlp(2, 3)}
    vulkan_backend.export(models, dict.fromkeys(models, (X,)), tmp_path / "m.pte")
    with load(tmp_path / "m.pte", memory_budget=4 * LAYER_BYTES) as program:
        for method in ("old", "new", "new", "new"):
            program.run(X, method=method)
        before = program.stats.weight_bytes_read
        assert_matches(program.run(X, method="new"), models["new"](X))
        assert program.stats.weight_bytes_read == before


def test_too_small_a_budget_says_what_would_do(path):
    refusal = pytest.raises(InputError, match=r"'0\.weight' needs a memory_budget of")
    with load(path, memory_budget=1000) as program, refusal as error:
        program.run(X)
    enough = int(str(error.value).split()[-2].replace(",", ""))
    with load(path, memory_budget=enough) as program:
        assert_matches(program.run(X), mlp()(X))


@pytest.mark.parametrize("budget", [None, LAYER_BYTES])
def test_a_flipped_bit_names_the_parameter_every_time(path, budget):
    flip_a_bit(path, "5.weight")
    with load(path, verify=False) as careless, load(path, memory_budget=budget) as program:
        careless.run(X)  # Its unchecked copy must not be shared.
        for _ in range(2):
            with pytest.raises(IntegrityError, match=r"'5\.weight'"):
                program.run(X)


@pytest.mark.parametrize(("verify", "error"), [(True, IntegrityError), (False, FileError)])
def test_a_file_changed_between_streamed_runs_is_noticed(path, verify, error):
    with load(path, memory_budget=LAYER_BYTES, verify=verify) as program:
        program.run(X)
        flip_a_bit(path, "5.weight")
        os.utime(path, ns=(1, 1))  # The clock may not have ticked since the export.
        with pytest.raises(error):
            program.run(X)
