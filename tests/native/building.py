"""Builds the C player for the tests, and runs its command."""

import os
import subprocess

import numpy as np

from runtime_shim.native import FOLDER

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# A driver keeps memory until its process ends. test_faults.py counts the player's own.
QUIET_SANITIZERS = {"ASAN_OPTIONS": "detect_leaks=0:exitcode=99", "UBSAN_OPTIONS": "exitcode=99"}
VALIDATING = {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}


def call(*command, **environment):
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build(folder, *settings, flags=""):
    """Configures and builds in `folder`, with warnings as errors."""
    warnings = (f"-DCMAKE_{language}_FLAGS=-Werror {flags}" for language in ("C", "CXX"))
    call("cmake", "-S", FOLDER, "-B", folder, *warnings, *settings)
    call("cmake", "--build", folder)
    return folder


class Command:
    """`vkpte-run`, with its files in a folder."""

    def __init__(self, program, folder, launcher=(), **environment):
        self.start, self.folder = [*launcher, program], folder
        self.environment = os.environ | QUIET_SANITIZERS | environment

    def attempt(self, model, plan, inputs, *options, outputs=1):
        command = [*self.start, model, plan, *options]
        for number, array in enumerate(inputs):
            np.save(path := self.folder / f"input{number}.npy", np.asarray(array))
            command += "-i", path
        for number in range(outputs):
            command += "-o", self.folder / f"output{number}.npy"
        return subprocess.run(command, capture_output=True, text=True, env=self.environment)

    def __call__(self, *arguments, outputs=1):
        """The outputs. The validation layer would write to standard output."""
        done = self.attempt(*arguments, outputs=outputs)
        assert (done.returncode, done.stdout) == (0, ""), done.stdout[:3000] + done.stderr[-3000:]
        return [np.load(self.folder / f"output{number}.npy") for number in range(outputs)]

    def error(self, *arguments, outputs=1):
        done = self.attempt(*arguments, outputs=outputs)
        assert (done.returncode, done.stdout) == (1, ""), done.stdout + done.stderr[-3000:]
        return done.stderr


def assert_same_bytes(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(ours, theirs)
        assert ours.tobytes() == theirs.tobytes()
