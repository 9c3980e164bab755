import pytest

from tests.oracle.runtime import LIBRARY, Oracle


def pytest_collection_modifyitems(config, items):
    """Unless VKPTE_STOCK_RUNTIME names a build of ExecuTorch's backend, its tests are left out."""
    if not LIBRARY:
        config.hook.pytest_deselected(items=list(filter(_needs_oracle, items)))
        items[:] = [item for item in items if not _needs_oracle(item)]


def _needs_oracle(item):
    runtime = item.callspec.params.get("run") if hasattr(item, "callspec") else None
    return "oracle" in item.fixturenames or runtime == "cpp"


@pytest.fixture(scope="session")
def oracle():
    running = Oracle()
    yield running
    running.close()
