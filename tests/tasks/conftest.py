import functools

import pytest

from tests.tasks import checkpoints
from vkpte.cli import run_app


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The folder of one of `checkpoints`, and its file from `vkpte export` with no options."""

    @functools.cache
    def make(name):
        folder = getattr(checkpoints, name)(tmp_path_factory.mktemp(name) / "hf")
        with pytest.raises(SystemExit) as stop:
            run_app(["export", str(folder), "-o", str(path := folder.with_name("m.pte"))])
        assert not stop.value.code
        return str(folder), path

    return make
