"""`memory_limit` covers weights, state and activations."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from runtime_shim import StreamingNote
from runtime_shim.player import memory_limit
from runtime_shim.player.device import Device, open_device
from serialization import InputError
from tests import harness
from tests.language import tiny
from vkpte.causal import export_causal
from vulkan_backend import export

MIB = 1 << 20
SMALL, LARGE = (np.ones((rows, 256), np.float32) for rows in (2, 512))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """2 MiB of weights, and up to 1.5 MiB of activations."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).eval()
    file, shapes = tmp_path_factory.mktemp("limit") / "m.pte", [{0: Dim("rows", max=512)}]
    return export(model, (torch.ones(2, 256),), file, dynamic_shapes=shapes).path


def held(program):
    stats = program.stats
    return stats.weight_bytes + stats.activation_bytes + stats.state_bytes


def test_weights_stream_once_the_activations_leave_no_room(path):
    with harness.load(path) as free, harness.load(path, memory_limit=3 * MIB) as program:
        with warnings.catch_warnings(action="error"):
            assert np.array_equal(program.run(SMALL), free.run(SMALL))
        with pytest.warns(StreamingNote, match="may use 3,145,728"):
            assert np.array_equal(program.run(LARGE), free.run(LARGE))
        assert held(program) <= 3 * MIB < held(free)
        assert np.array_equal(program.run(SMALL), free.run(SMALL))


def test_a_refused_run_leaves_the_limit_as_it_was(tmp_path):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).eval()
    shapes = [{0: Dim("rows", max=1024)}]
    path = export(model, (torch.ones(2, 1024),), tmp_path / "m.pte", dynamic_shapes=shapes).path
    small, large = (np.ones((rows, 1024), np.float32) for rows in (1, 240))
    with harness.load(path, memory_limit=2 * MIB) as program:
        with pytest.warns(StreamingNote):
            expected = program.run(small)
        before = program.stats
        with pytest.raises(InputError, match="or a memory_limit of") as refusal:
            program.run(large)
        assert program.stats == before
        assert np.array_equal(program.run(small), expected)
    advised = int(str(refusal.value).split()[-1].replace(",", ""))
    with harness.load(path, memory_limit=advised) as program, pytest.warns(StreamingNote):
        assert program.run(large)[0].shape == large.shape


def test_by_default_the_limit_is_the_free_memory(path, monkeypatch):
    assert (open_device().free_bytes() or MIB) >= MIB
    monkeypatch.setattr(Device, "free_bytes", lambda _: MIB)
    monkeypatch.setattr(memory_limit, "_LEAST_AUTOMATIC_BUDGET", MIB // 2)
    with harness.load(path) as program, harness.load(path, memory_limit=None) as free:
        with pytest.warns(StreamingNote):
            got = program.run(SMALL)
        assert np.array_equal(got, free.run(SMALL))
        assert held(program) <= MIB < held(free)


def test_a_growing_cache_takes_room_from_the_weights(tmp_path):
    model = tiny.model(max_position_embeddings=2048, intermediate_size=512)
    path = export_causal(model, None, tmp_path / "m.pte", forward=False).path
    logits, limit = [], 3 * MIB // 2
    for options in {}, {"memory_limit": limit}:
        with (
            harness.load(path, **options) as program,
            warnings.catch_warnings(record=True) as notes,
        ):
            warnings.simplefilter("always")
            program.run([[1]], [0], method="decode")
            assert not notes
            logits.append(program.run([[1]], [1500], method="decode"))
            assert len(notes) == len(options)
            assert (held(program) <= limit) == bool(options)
    assert np.array_equal(*logits)


def test_limits_that_cannot_be_kept(path, vkpte, tmp_path):
    with pytest.raises(InputError, match="positive integer or 'auto', not 'all'"):
        harness.load(path, memory_limit="all")
    with harness.load(path, memory_limit=MIB) as program:
        with pytest.raises(InputError, match="activations and state alone need"):
            program.run(LARGE)
        with pytest.warns(StreamingNote):
            program.run(SMALL)
    np.save(tmp_path / "x.npy", SMALL)
    result = vkpte("run", path, "-i", tmp_path / "x.npy", "--memory-limit", "1MiB")
    assert result.status == 0
    assert "note: the model needs" in result.err
