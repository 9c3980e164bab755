"""Every test is seeded, and runs under the validation layer with synchronisation validation on."""

import contextlib
import json
import os
import zlib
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


def pytest_collection_modifyitems(config, items):
    if (every := config.option.sample) < 1:
        raise pytest.UsageError("--sample takes a whole number from 1 up")
    left_out = {item for item in items if zlib.crc32(item.name.encode()) % every}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
