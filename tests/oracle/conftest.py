import pytest

from tests.oracle.runtime import LIBRARY, Oracle


def pytest_collection_modifyitems(config, items):
    """Unless VKPTE_STOCK_RUNTIME names a build of ExecuTorch's backend, its tests are left out."""
    if not LIBRARY:
        config.hook.pytest_deselected(items=[i for i in items if "oracle" in i.fixturenames])
        items[:] = [item for item in items if "oracle" not in item.fixturenames]


@pytest.fixture(scope="session")
def oracle():
    running = Oracle()
    yield running
    running.close()
