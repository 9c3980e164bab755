"""Every test is seeded, and runs under the validation layer with synchronisation validation on."""

import json
import os
from dataclasses import dataclass

import pytest
import torch

os.environ.setdefault("VKPTE_VALIDATE", "1")

from runtime_shim.device.instance import validation_messages
from vkpte.cli import run_app

torch.manual_seed(0)  # For what modules make as they are collected.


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
