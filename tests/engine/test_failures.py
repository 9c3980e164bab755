"""Device faults, interrupts, forks, threads and long lives."""

import gc
import itertools
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import vulkan as vk
from torch import nn

import runtime_shim
import vulkan_backend
from serialization import DeviceError, DeviceLostError, DeviceMemoryError, FileError, IntegrityError
from tests.comparing import assert_matches
from tests.harness import load

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(64, 96), nn.Softmax(-1), nn.Linear(96, 64)).requires_grad_(False)
X = torch.randn(1, 64)
STAGED = "staging,max_groups=999"  # A device of its own, since these tests lose it.
# What makes each kind of object, and what ends it.
OBJECTS = {
    "vkAllocateMemory": "vkFreeMemory",
    "vkCreateBuffer": "vkDestroyBuffer",
    "vkAllocateCommandBuffers": "vkFreeCommandBuffers",
    "vkCreateDescriptorPool": "vkDestroyDescriptorPool",
    "vkCreateShaderModule": "vkDestroyShaderModule",
    "vkCreateDevice": "vkDestroyDevice",
}
FALLIBLE = {*OBJECTS, "vkAllocateDescriptorSets", "vkCreateComputePipelines", "vkCreateFence"}


@pytest.fixture
def path(tmp_path):
    vulkan_backend.export(MODEL, (X,), tmp_path / "m.pte")
    return tmp_path / "m.pte"


class Driver:
    """Stands between the runtime and Vulkan. It counts calls, and can fail the nth fallible one."""

    def __init__(self, patch):
        self.calls, self._lib = Counter(), vk.lib
        self.fail(None, None)
        for name in {*FALLIBLE, *OBJECTS.values()}:
            patch.setattr(vk, name, self._wrap(name, getattr(vk, name)))
        patch.setattr(vk, "lib", self)

    def fail(self, nth, error):
        self._countdown, self._error = nth, error

    def _due(self):
        if self._countdown is not None:
            self._countdown -= 1
        return self._countdown == -1

    def _wrap(self, name, function):
        def call(*args):
            if name in FALLIBLE and self._error is not vk.VkErrorDeviceLost and self._due():
                raise self._error
            self.calls[name] += 1
            return function(*args)

        return call

    def __getattr__(self, name):
        function = getattr(self._lib, name)
        if name not in ("vkQueueSubmit", "vkWaitForFences"):
            return function

        def call(*args):
            if not self._due():
                return function(*args)
            codes = {error: code for code, error in vk.exception_codes.items()}
            if self._error not in codes:
                raise self._error
            return codes[self._error]

        return call

    def alive(self):
        gc.collect()
        return {made: self.calls[made] - self.calls[ended] for made, ended in OBJECTS.items()}


def run_once(path, **options):
    with load(path, STAGED, **options) as program:
        assert_matches(program.run(X), MODEL(X))


@pytest.mark.parametrize(
    ("fault", "raised", "budget"),
    [
        (vk.VkErrorOutOfDeviceMemory, DeviceMemoryError, None),
        (vk.VkErrorDeviceLost, DeviceLostError, 60_000),
        (KeyboardInterrupt, KeyboardInterrupt, 60_000),
        pytest.param(
            vk.VkErrorOutOfDeviceMemory, DeviceMemoryError, 60_000, marks=pytest.mark.slow
        ),
        pytest.param(vk.VkErrorDeviceLost, DeviceLostError, None, marks=pytest.mark.slow),
        pytest.param(KeyboardInterrupt, KeyboardInterrupt, None, marks=pytest.mark.slow),
    ],
)
def test_a_fault_at_each_step_is_caught_and_leaks_nothing(path, monkeypatch, budget, fault, raised):
    driver = Driver(monkeypatch)
    run_once(path, memory_budget=budget)
    settled = driver.alive()
    # Losing the device compiles everything again, so with a budget only some steps are tried.
    for nth in itertools.count(0, 9 if budget else 1):
        driver.fail(nth, fault)
        program = None
        try:
            program = load(path, STAGED, memory_budget=budget)
            program.run(X)
        except raised:
            driver.fail(None, None)
            if program and raised is not DeviceLostError:
                assert_matches(program.run(X), MODEL(X))
        else:
            break
        finally:
            driver.fail(None, None)
            if program:
                program.close()
        run_once(path, memory_budget=budget)
        assert driver.alive() == settled
    assert nth > 8


def test_a_forked_child_gets_a_clear_error(path):
    with load(path) as program:
        program.run(X)
        if (child := os.fork()) == 0:
            refusals = 0
            try:
                for attempt in (lambda: program.run(X.numpy()), lambda: load(path)):
                    try:
                        attempt()
                    except DeviceError as error:
                        refusals += "forked" in str(error)
            finally:
                os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert_matches(program.run(X), MODEL(X))


def test_eight_threads_on_one_program_and_on_their_own(path):
    def work(seed):
        inputs = torch.randn(20, 1, 64, generator=torch.Generator().manual_seed(seed))
        with runtime_shim.load(path) as own:
            for x, program in zip(inputs, itertools.cycle([shared, own]), strict=False):
                assert_matches(program.run(x), MODEL(x))

    with load(path) as shared, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_runs_and_reloads_leave_memory_descriptors_and_objects_flat(path, monkeypatch):
    driver, process, x = Driver(monkeypatch), psutil.Process(), X.numpy()

    def churn(runs, loads):
        with load(path) as program:
            for _ in range(runs):
                program.run(x)
        for _ in range(loads):
            with load(path) as program:
                program.run(x)
        return (driver.alive(), process.num_fds()), process.memory_info().rss

    before, rss_before = churn(100, 10)
    after, rss_after = churn(10_000, 200)
    assert after == before
    assert rss_after - rss_before < 4 << 20


def test_a_program_that_is_dropped_unclosed_is_freed(path):
    with load(path) as observer:
        gc.collect()
        before = observer.stats.device_bytes
        load(path).run(X)
        gc.collect()
        assert observer.stats.device_bytes == before


@pytest.mark.parametrize("change", ["replace", "delete", "truncate", "overwrite"])
def test_a_file_changed_after_load_gives_the_answer_or_an_error(path, change):
    with load(path) as program:
        if change == "replace":
            vulkan_backend.export(nn.Linear(64, 64), (X,), path)
        elif change == "delete":
            path.unlink()
        elif change == "truncate":
            os.truncate(path, 9000)
        else:
            path.write_bytes(np.ones(path.stat().st_size, np.uint8).tobytes())
        if change in ("replace", "delete"):
            assert_matches(program.run(X), MODEL(X))
        else:
            with pytest.raises(FileError if change == "truncate" else IntegrityError):
                program.run(X)
