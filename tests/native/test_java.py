"""The Java class on a JVM that checks each JNI call. Checks.java prints what these tests judge."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import runtime_shim
import vulkan_backend
from runtime_shim.ahead_of_time import compile_model
from runtime_shim.native import FOLDER
from tests.harness import Function
from tests.native.building import VALIDATING, build, call

TABLE = torch.arange(1280.0).reshape(5, 256)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(TABLE)
        self.register_buffer("runs", torch.zeros(1))

    def forward(self, ids):
        self.runs.add_(1)
        return self.table(ids) * self.runs, ids + 1


def write_files(folder):
    """The model, and the same files at odd offsets of one archive, as an app's assets are."""
    model, plan, data = folder / "m.pte", folder / "m.plan", folder / "m.ptd"
    shapes = {"ids": {0: torch.export.Dim("n", max=4)}}
    inputs = (torch.tensor([1, 2]),)
    vulkan_backend.export(Counting(), inputs, model, dynamic_shapes=shapes, weights=data)
    compile_model(model, plan, profiles=[])
    vulkan_backend.export(Function(lambda x: x + torch.rand(2)), inputs, folder / "random.pte")
    compile_model(folder / "random.pte", folder / "random.plan", profiles=[])
    content, ranges = b"", []
    for part in model, plan, data:
        content += b"padding"
        ranges += len(content), part.stat().st_size
        content += part.read_bytes()
    (folder / "app.apk").write_bytes(content + b"padding")
    return ranges


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("java")


@pytest.fixture(scope="module")
def seen(folder):
    ranges = write_files(folder)
    build(folder / "build", "-DVKPTE_JNI=ON", "-DCMAKE_BUILD_TYPE=Debug")
    sources = FOLDER / "java/vkpte/Program.java", Path(__file__).with_name("Checks.java")
    call("javac", "--release", "8", "-Xlint:all,-options", "-Werror", "-d", folder, *sources)
    command = ["java", "-Xcheck:jni", f"-Djava.library.path={folder}/build/java", "-cp", folder]
    # glibc then overwrites what is freed, so that reading it gives a wrong answer.
    environment = os.environ | VALIDATING | {"MALLOC_PERTURB_": "165"}
    with open(folder / "app.apk", "rb") as archive:
        done = subprocess.run(
            [*command, "Checks", folder, *map(str, (archive.fileno(), *ranges))],
            capture_output=True,
            text=True,
            cwd=folder,
            env=environment,
            pass_fds=[archive.fileno()],
            timeout=300,
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for complaint in "WARNING", "Validation":
        assert complaint not in done.stdout + done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)


@pytest.mark.parametrize(
    ("name", "ids", "runs"),
    [
        ("first", [1, 2], 1),  # It is read after two more runs, and after the program is closed.
        ("second", [3, 4, 0], 2),
        ("after reset", [1, 2], 1),
        ("asset", [1, 2], 1),
        ("recovered", [1, 2], 1),
    ],
)
def test_answers(seen, name, ids, runs):
    shape, values = json.loads(seen[name])
    np.testing.assert_array_equal(np.reshape(values, shape), TABLE[ids] * runs)


def test_a_program_describes_itself(seen):
    assert seen["forward"] == "[ids, INT64, false, [0], [4], 2, INT64]"
    assert (seen["profile"], seen["integers"]) == ("baseline", "INT64 3")
    assert seen["device"]


def test_the_pipeline_cache_is_saved_under_its_name(seen, folder):
    assert (folder / "shaders-\N{GRINNING FACE}").stat().st_size


def test_a_seed_gives_pythons_random_numbers(seen, folder):
    with runtime_shim.load(folder / "random.pte", seed=2**64 - 7) as program:
        (expected,) = program.run([1, 2])
    np.testing.assert_array_equal(np.float32(json.loads(seen["seeded"])[1]), expected)
    assert seen["unseeded twice alike"] == "false"


def test_threads_take_turns(seen):
    assert seen["wrong in threads"] == "0"


def test_text_that_is_cut_within_a_character_is_decoded(seen):
    assert "\\ufffd" in seen["cut"] + seen["cut later"]


REFUSALS = {
    "heap": ("IllegalArgumentException", "not direct"),
    "small": ("IllegalArgumentException", "needs 16 bytes, and the buffer has 15"),
    "order": ("IllegalArgumentException", "nativeOrder"),
    "negative": ("IllegalArgumentException", "negative"),
    "overflow": ("IllegalArgumentException", "too large"),
    "rank": ("IllegalArgumentException", "at most 16 axes"),
    "zero": ("IllegalArgumentException", "U+0000"),
    "absent": ("BAD_FILE", "\\ud83d\\ude00: No such file"),
    "no data": ("BAD_FILE", ".ptd"),
    "no descriptor": ("BAD_FILE", "Bad file descriptor"),
    "no device": ("NO_DEVICE", "no such device"),
    "dtype": ("BAD_INPUT", "must be int64[0..4], not bool[2]"),
    "many": ("BAD_INPUT", "got 1000 inputs"),
    "index": ("BAD_INPUT", "99"),
    "unreset": ("NEEDS_RESET", "reset"),
}
for _name in "buffer", "path", "method", "input", "inputs":
    REFUSALS[f"null {_name}"] = "NullPointerException", ""
for _name in "run", "warmUp", "reset", "deviceName":
    REFUSALS[f"closed {_name}"] = "IllegalStateException", "the program is closed"


@pytest.mark.parametrize("name", REFUSALS)
def test_misuse_is_an_exception(seen, name):
    kind, text = REFUSALS[name]
    assert seen[name].startswith(kind) and text in seen[name]
