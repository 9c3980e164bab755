"""How a run's work is divided into submits."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
import vulkan as vk
from torch import nn
from torch.nn.functional import embedding

import vulkan_backend
from runtime_shim.debugging import profile
from runtime_shim.generation import Generator
from runtime_shim.player import residency, watchdog
from runtime_shim.player.device.queue import Queue
from serialization import InputError
from tests.comparing import assert_matches
from tests.engine.test_rollback import interrupt
from tests.export.checks import Model
from tests.harness import engine_of, load

LAYERS, WIDTH = 24, 256
MODEL = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
for layer in MODEL.requires_grad_(False):
    nn.init.orthogonal_(layer.weight)
X = torch.randn(1, WIDTH)
CHAT = Path(__file__).parents[1] / "compatibility/releases/0.1.1/chat.pte"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("submits") / "m.pte"
    vulkan_backend.export(MODEL, (X,), path)
    return path


@pytest.fixture(autouse=True)
def _one_layer_in_a_recording(monkeypatch):
    monkeypatch.delenv("VKPTE_MAX_SUBMIT_MS", raising=False)
    monkeypatch.setattr(residency, "_RECORDING_BYTES", 4 * WIDTH * WIDTH)


@pytest.fixture
def driver_submits(monkeypatch):
    """The number of command buffers in each call of vkQueueSubmit."""
    counts, real = [], vk.lib

    class Counting:
        def __getattr__(self, name):
            return getattr(real, name)

        def vkQueueSubmit(self, queue, count, info, fence):
            counts.append(info.commandBufferCount)
            return real.vkQueueSubmit(queue, count, info, fence)

    monkeypatch.setattr(vk, "lib", Counting())
    return counts


def submits_of_a_run(program):
    before = program.stats.submits
    assert_matches(program.run(X), MODEL(X))
    return program.stats.submits - before


@pytest.mark.parametrize("force", ["", "gpu,staging,noncoherent"])
def test_loading_submits_each_recording_and_resident_weights_take_one_buffer(
    path, force, driver_submits
):
    with load(path, force) as program:
        assert [submits_of_a_run(program) for _ in range(3)] == [LAYERS, 1, 1]
        assert program.stats.recordings == LAYERS + 1
        assert force or driver_submits[-2:] == [1, 1]
        with load(path, force) as sharing_the_weights:
            assert submits_of_a_run(sharing_the_weights) == 1
    with load(path, force) as program:
        program.prepack()
        assert submits_of_a_run(program) == 1


def test_a_budget_submits_each_recording(path):
    with load(path, memory_budget=3 << 20) as program:
        assert [submits_of_a_run(program) for _ in range(2)] == [LAYERS, LAYERS]


def test_the_count_is_of_the_drivers_submits(path, driver_submits):
    with load(path, max_submit_ms=1) as program:
        program.prepack()
        assert 1 < submits_of_a_run(program) == len(driver_submits) < LAYERS
        profile(program, [X], runs=1)
        assert program.stats.submits == len(driver_submits)


def test_a_discrete_device_gets_more_work_in_a_submit(path, monkeypatch):
    with load(path) as program:
        program.prepack()
        device, counts = engine_of(program).device, {}
        for kind in ("discrete", "integrated"):
            monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind=kind))
            with load(path, max_submit_ms=1) as bounded:
                counts[kind] = submits_of_a_run(bounded)
    assert counts["discrete"] < counts["integrated"]


def test_submits_grow_once_the_device_has_shown_its_pace(path, monkeypatch):
    """The clock makes each run take a hundredth of its estimate, and then all of it."""
    learn, share = watchdog.Pace.learn, [0.01]
    monkeypatch.setattr(watchdog, "_LEAST_TIMED_SECONDS", 0)
    monkeypatch.setattr(watchdog.Pace, "learn", lambda pace, e, _: learn(pace, e, e * share[0]))
    with load(path, max_submit_ms=1) as program:
        program.prepack()
        cautious, timed, learned = (submits_of_a_run(program) for _ in range(3))
        assert cautious == timed > learned == 1
        share[0] = 1
        assert [submits_of_a_run(program) for _ in range(2)] == [1, cautious]


def test_the_argument_overrides_the_environment(path, monkeypatch):
    monkeypatch.setenv("VKPTE_MAX_SUBMIT_MS", "1")
    with load(path) as lowered, load(path, max_submit_ms=np.int64(400)) as usual:
        lowered.prepack()
        assert submits_of_a_run(lowered) > submits_of_a_run(usual) == 1


@pytest.mark.parametrize("bound", [0, -5, 2.5, "10", True, float("nan"), 10**400])
def test_a_wrong_bound_is_refused(path, bound):
    with pytest.raises(InputError, match=r"max_submit_ms is .*whole number of milliseconds"):
        load(path, max_submit_ms=bound)


@pytest.mark.parametrize("text", ["0", "soon", "1.5"])
def test_a_command_names_a_wrong_variable(text, monkeypatch, vkpte):
    monkeypatch.setenv("VKPTE_MAX_SUBMIT_MS", text)
    result = vkpte("generate", CHAT, "--prompt", "Hi")
    assert (result.status, "VKPTE_MAX_SUBMIT_MS is" in result.err) == (1, True)


def test_a_generator_takes_the_bound():
    submits, tokens = [], []
    for bound in (None, 1):
        with Generator(CHAT, max_submit_ms=bound) as generator:
            generator.program.prepack()
            tokens.append(generator.generate("Hi", raw=True, temperature=0, max_tokens=3).tokens)
            submits.append(generator.program.stats.submits)
    assert tokens[0] == tokens[1]
    assert len(tokens[0]) == submits[0] < submits[1]


def test_a_low_bound_splits_one_product_and_queues_two_submits_at_most(tmp_path, monkeypatch):
    model, x = nn.Linear(512, 512).requires_grad_(False), torch.randn(256, 512)
    vulkan_backend.export(model, (x,), tmp_path / "m.pte")
    queued, submit = [], Queue.submit

    def watched(queue, buffers):
        queued.append(len(queue._pending) + 1)
        return submit(queue, buffers)

    monkeypatch.setattr(Queue, "submit", watched)
    submits = []
    for bound in (None, 2):
        with load(tmp_path / "m.pte", max_submit_ms=bound) as program:
            assert_matches(program.run(x), model(x))
            submits.append(program.stats.submits)
    assert submits[0] == 1 and submits[1] >= 3
    assert max(queued) == 2


def test_a_gather_is_not_charged_for_its_whole_table(tmp_path):
    model, ids = Model(lambda m, i: embedding(i, m.t).sum(-1), t=torch.randn(4096, 1024)), [5]
    vulkan_backend.export(model, (torch.tensor(ids),), tmp_path / "m.pte")
    with load(tmp_path / "m.pte", max_submit_ms=1) as program:
        program.run(ids)
        assert program.stats.submits == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_between_submits_of_several_recordings(tmp_path):
    def body(m, x, at):
        m.log.index_put_((at,), x, accumulate=True)
        y = m.layers(x)
        m.log.index_put_((at - 1,), y, accumulate=True)
        return m.log * 1, m.runs.add_(1) * 1

    model = Model(body, layers=MODEL, log=torch.zeros(2, WIDTH), runs=torch.zeros(1))
    vulkan_backend.export(model, (X, torch.tensor([1])), tmp_path / "m.pte")
    inputs, once = (X.numpy(), np.array([1])), torch.cat([MODEL(X), X])
    with load(tmp_path / "m.pte", max_submit_ms=1) as program:
        program.run(*inputs)
        program.run(*inputs)  # Its weights are now resident, so it is recorded for the last time.
        before = program.stats.submits
        points, undone = interrupt(lambda: program.run(*inputs), 0), 0
        assert 1 < program.stats.submits - before < LAYERS
        for nth in range(1, points, 7):
            program.reset()
            program.run(*inputs)
            interrupt(lambda: program.run(*inputs), nth)
            log, runs = program.run(*inputs)
            undone += runs.item() == 2
            assert_matches([log], once * runs.item())
    assert undone > points // 14
