"""Every test is seeded, and runs under the validation layer with synchronisation validation on."""

import contextlib
import functools
import hashlib
import json
import math
import os
import time
import zlib
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

os.environ.setdefault("VKPTE_VALIDATE", "1")
os.environ.setdefault("VKPTE_FORCE", "")  # Adding it later could crash a thread that reads them.

from runtime_shim.player.device.instance import validation_messages
from tests.liberties.driver import taking_liberties
from vkpte.cli import run_app

torch.manual_seed(0)  # For what modules make as they are collected.


def pytest_addoption(parser):
    text = "edit every shader to do what Vulkan lets a driver do"
    parser.addoption("--liberties", action="store_true", help=text)
    text = "run about one in N of the tests, and always the same ones"
    parser.addoption("--sample", type=int, default=1, metavar="N", help=text)
    text = "choose the sample and the order by this text, such as a commit's hash"
    parser.addoption("--rotate", default="", metavar="TEXT", help=text)
    text = "start no test after this many seconds of testing"
    parser.addoption("--seconds", type=float, default=math.inf, metavar="S", help=text)


def pytest_collection_modifyitems(config, items):
    if (every := config.option.sample) < 1:
        raise pytest.UsageError("--sample takes a whole number from 1 up")
    seed = config.option.rotate
    turn = zlib.crc32(seed.encode())
    left_out = {item for item in items if (zlib.crc32(item.name.encode()) + turn) % every}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    if seed:
        items[:] = _taking_turns(items, seed)


def _taking_turns(items, seed):
    """Shuffled, with one case of each function first, so that a long table crowds out no test."""

    def shuffled(name):
        return hashlib.sha256((seed + name).encode()).digest()

    seen, places = Counter(), {}
    for item in sorted(items, key=lambda item: shuffled(item.nodeid)):
        # Marks have not deselected anything yet, so slow cases are counted apart.
        function = item.nodeid.partition("[")[0] + str(bool(item.get_closest_marker("slow")))
        places[item] = seen[function], shuffled(function)
        seen[function] += 1
    return sorted(items, key=places.get)


_first_test_at = functools.cache(time.monotonic)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.monotonic() - _first_test_at() > item.config.option.seconds:
        pytest.skip("--seconds have passed")


@pytest.fixture(autouse=True, scope="session")
def _liberties(request):
    with taking_liberties() if request.config.option.liberties else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["VKPTE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        messages = list(validation_messages)
        validation_messages.clear()
        assert not messages, "\n".join(messages[:3])


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def vkpte(capsys):
    def call(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run_app([str(arg) for arg in args])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return call
