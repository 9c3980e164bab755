import pytest

from tests.oracle.runtime import LIBRARY, Oracle


@pytest.fixture(scope="session")
def oracle():
    if not LIBRARY:
        pytest.skip("VKPTE_STOCK_RUNTIME names no build of ExecuTorch's Vulkan backend")
    running = Oracle()
    yield running
    running.close()
