"""The commands that replace files, under the rules of Windows and of Android."""

import os

import psutil
import pytest

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(params=["Windows", "Termux"], autouse=True)
def _system(request, monkeypatch):
    def unless_open(function):
        def call(*paths, **options):
            held = {file.path for file in psutil.Process().open_files()}
            if held & set(map(os.path.realpath, paths)):
                raise PermissionError(13, "The file is being used by another process")
            return function(*paths, **options)

        return call

    if request.param == "Termux":
        monkeypatch.delattr(os, "link")
    else:
        for name in ("replace", "unlink"):
            monkeypatch.setattr(os, name, unless_open(getattr(os, name)))


@pytest.mark.parametrize(
    "command",
    [
        "weights split base.pte -o base.pte",
        "weights embed base.pte -o base.pte",
        "weights merge base.ptd tuned.pte -o base.ptd",
        "export base.pt2 -o base.pte",
    ],
)
def test_files_are_replaced_in_place(vkpte, assert_runs, command):
    before = {*os.listdir(), "base.ptd"}
    for line in ("weights split base.pte -o base.pte", command):
        result = vkpte(*line.split())
        assert result.status == 0, result.err
    assert set(os.listdir()) == before
    assert_runs("base.pte", "base.npy")
