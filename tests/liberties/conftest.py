"""The tests of this folder take the liberties with or without `--liberties`."""

import contextlib

import pytest

from tests.liberties.driver import taking_liberties


@pytest.fixture(autouse=True, scope="module")
def _always_liberties(request):
    with contextlib.nullcontext() if request.config.option.liberties else taking_liberties():
        yield
