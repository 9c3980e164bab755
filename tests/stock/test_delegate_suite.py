"""The wheel's own Vulkan delegate tests, exported by the stock backend and run by our runtime.

A seeded sample runs by default; `pytest tests/stock/test_delegate_suite.py -m ""` runs them all.
"""

import random

import pytest
from executorch.backends.vulkan.test import test_vulkan_delegate as suite

import runtime_shim
import tests.stock.exporting  # noqa: F401 - speeds the stock exporter up.


def _is_active(test):
    """The suite switches tests off with unittest.skip, or with a wrapper that only prints."""
    disabled = "DISABLED_TEST" in str(test.__code__.co_consts)
    return not disabled and not getattr(test, "__unittest_skip__", False)


_CASE = suite.TestVulkanBackend
NAMES = [
    name for name, test in vars(_CASE).items() if name.startswith("test_") and _is_active(test)
]
SAMPLE = random.Random(0).sample(NAMES, 10)
del _CASE


class _Module:
    def __init__(self, buffer):
        self._program = runtime_shim.Runtime.get().load_program(buffer)

    def run_method(self, name, inputs):
        return self._program.load_method(name).execute(inputs)


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_delegate_suite(name, monkeypatch):
    monkeypatch.setattr(suite, "_load_for_executorch_from_buffer", _Module)
    getattr(suite.TestVulkanBackend(name), name)()
