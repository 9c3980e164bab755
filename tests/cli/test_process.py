"""The edges of the process: signals, standard streams and limits on memory."""

import os
import signal
import subprocess
import sys

import pytest

from runtime_shim.player.device import open_device
from runtime_shim.player.device.memory import Block
from runtime_shim.player.device.native import vk
from serialization import DeviceMemoryError

pytestmark = pytest.mark.usefixtures("folder")
SPLIT = ["weights", "split", "base.pte", "-o", "base.pte", "--shard-size", "1KiB"]


def command(*args, setup="", shell=""):
    """Runs the entry point after the Python statements `setup`, with a shell's redirections."""
    code = f"import os, signal, sys\n{setup}\nfrom vkpte.__main__ import main\nmain()"
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {shell}', "sh", sys.executable, "-c", code, *args],
        capture_output=True,
        text=True,
        env=os.environ | {"VKPTE_VALIDATE": "0", "OPENBLAS_NUM_THREADS": "1"},
    )


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", -15), ("SIGHUP", -1), ("SIGINT", 130)])
def test_a_signal_during_a_write_leaves_no_file(name, status):
    before = sorted(os.listdir())
    setup = f"""
signal.signal(signal.{name}, signal.SIG_DFL)
os.fsync = lambda _: signal.raise_signal(signal.{name})
"""
    done = command(*SPLIT, setup=setup)
    assert (done.returncode, done.stderr, sorted(os.listdir())) == (status, "", before)


def test_a_second_signal_does_not_stop_the_cleaning():
    before = sorted(os.listdir())
    setup = """
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
sys.addaudithook(lambda event, _: event == "os.remove" and os.fsync(0))
"""
    assert (command(*SPLIT, setup=setup).returncode, sorted(os.listdir())) == (-15, before)


def test_an_ignored_signal_stays_ignored():
    setup = """
signal.signal(signal.SIGHUP, signal.SIG_IGN)
os.fsync = lambda _: signal.raise_signal(signal.SIGHUP)
"""
    assert command(*SPLIT, setup=setup).returncode == 0


def test_ctrl_c_during_start_up():
    setup = """
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: args[:1] == ("numpy",) and signal.raise_signal(signal.SIGINT))
"""
    done = command("devices", setup=setup)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def test_importing_installs_no_handler():
    code = """
import signal
handlers = lambda: [signal.getsignal(number) for number in signal.Signals]
before = handlers()
import vkpte.__main__, vkpte.cli
assert handlers() == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("args", "shell", "cause"),
    [
        (["inspect", "base.pte"], ">/dev/full", "No space left on device"),
        (["verify", "base.pte", "--json"], ">/dev/full", "No space left on device"),
        (["weights", "list", "base.pte"], ">&-", "Bad file descriptor"),
    ],
)
def test_output_that_cannot_be_written(args, shell, cause):
    done = command(*args, shell=shell)
    assert done.returncode == 1
    assert done.stderr == f"error: standard output: cannot write: {cause}\n"


def test_a_reader_that_has_left_is_not_reported():
    setup = "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)"
    done = command("verify", "base.pte", setup=setup)
    assert (done.returncode, done.stderr) == (1, "")


def test_notes_stay_out_of_the_result_when_standard_error_is_closed():
    done = command("verify", "nosuch.pte", shell="2>&- <&-")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_mapping_that_failed_without_saying_so(monkeypatch):
    failed = vk.ffi.buffer(vk.ffi.cast("char*", -1), 64)
    monkeypatch.setattr(vk, "vkMapMemory", lambda *_: failed)
    with pytest.raises(DeviceMemoryError, match="allocating 64 bytes"):
        Block(open_device().memory, 64, host=True)
