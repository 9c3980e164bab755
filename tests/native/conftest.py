import pytest

from tests.native.building import SANITIZERS, VALIDATING, Command, build


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """The folder of a build with AddressSanitizer and UBSan."""
    return build(tmp_path_factory.mktemp("sanitized"), "-DCMAKE_BUILD_TYPE=Debug", flags=SANITIZERS)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The folder of the build that users get."""
    return build(tmp_path_factory.mktemp("released"))


@pytest.fixture
def play(sanitized, tmp_path):
    return Command(sanitized / "vkpte-run", tmp_path, **VALIDATING)
