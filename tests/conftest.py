"""Every test runs under the validation layer, with synchronisation validation on."""

import os

import pytest

os.environ.setdefault("VKPTE_VALIDATE", "1")

from runtime_shim.device.instance import validation_messages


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
