import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import runtime_shim
import vulkan_backend
from runtime_shim.player.device import open_device
from tests.harness import Function, flip_a_bit

pytestmark = pytest.mark.usefixtures("folder")


def test_devices(vkpte):
    first = vkpte("devices", "--json").json[0]
    row = next(line for line in vkpte("devices").out.splitlines() if first["name"] in line)
    assert first["profile"] in row.split()


def test_export_a_pt2_then_run_it(vkpte, assert_runs):
    Path("labels.txt").write_text("cat")
    options = ["--weights", "m.ptd", "--shard-size", "16KiB", "--object", "labels=labels.txt"]
    report = vkpte("export", "base.pt2", "-o", "m.pte", "--json", *options).json
    assert (report["partitions"], report["cpu_operators"]) == (1, [])
    assert len(report["data_files"]) > 1
    assert vkpte("inspect", "m.pte", "--json").json["objects"][0]["bytes"] == 3
    assert_runs("m.pte", "base.npy")


def test_bits_with_a_group_size(vkpte):
    def export(group_size):
        options = "--bits", 5, "--group-size", group_size, "--json"
        assert vkpte("export", "base.pt2", "-o", "m.pte", *options).json["check"]["checked"]
        return Path("m.pte").read_bytes()

    assert export(64) != export(32)


def test_run_takes_inputs_by_name_or_position(vkpte, assert_runs):
    x, shift = np.load("in.npz")["x"], np.load("in.npz")["shift"]
    np.save("x.npy", x)
    np.save("s.npy", shift.astype(np.float64))
    np.savez("both.npz", x, shift)
    for inputs in (["both.npz"], ["x.npy", "s.npy"], ["shift=s.npy", "x.npy"]):
        assert_runs("base.pte", "base.npy", *(f"--inputs={item}" for item in inputs))
    result = vkpte("run", "base.pte", "-i", "in.npz", "--json", "--memory-budget", "1MiB").json
    np.testing.assert_allclose(
        result["outputs"][0]["first"], np.load("base.npy").flat[:5], atol=1e-5
    )


def test_inspect_describes_the_file_and_keeps_names_as_text(vkpte):
    (method,) = vkpte("inspect", "base.pte", "--json").json["methods"]
    assert [item["name"] for item in method["inputs"]] == ["x", "shift"]
    assert (method["gpu_operators"]["aten.linear.default"], method["cpu_operators"]) == (2, {})
    text = vkpte("inspect", "base.pte", "--graph").out
    assert "float32[2, 64]" in text
    assert "[red]labels" in text
    assert "\x1b" not in text


def test_a_flipped_bit_names_the_parameter(vkpte):
    assert vkpte("verify", "base.pte", "--json").json["verified"] == 5
    flip_a_bit("base.pte", "head.weight")
    for command in (["verify", "base.pte"], ["run", "base.pte", "-i", "in.npz"]):
        result = vkpte(*command)
        assert result.status == 1
        assert "head.weight" in result.err
    assert vkpte("run", "base.pte", "-i", "in.npz", "--no-verify").status == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.pte", "absent.pte: cannot open"),
        ("run in.npz", "zip archive"),
        ("run base.pte", "got 0 inputs; it takes 2 (x: float32[2, 64], shift: float32[2, 3])"),
        ("run base.pte -i base.npy -i base.npy", "'x' has shape [2, 3]"),
        ("run base.pte -i absent.npy", "absent.npy: cannot open"),
        ("run base.pte -i base.pte", "not a .npy or .npz"),
        ("run base.pte -i in.npz -o out.txt", "must end in .npz"),
        ("run base.pte -i in.npz --method decode", "no method 'decode'"),
        ("run base.pte -i in.npz --device 99", "99"),
        ("run base.pte -i in.npz -o absent/out.npz", "does not exist"),
        ("run base.pte -i in.npz -i x=base.npy", "'x' is given twice"),
        ("tune base.pte -i base.npy", "base.pte: method 'forward' got 1 inputs"),
        ("inspect .", "not a regular file"),
        ("export absent.pt2 -o m.pte", "absent.pt2"),
        ("export base.pt2 -o absent/m.pte", "does not exist"),
        ("weights merge base.pte -o tuned.pte", "must end in .ptd"),
        ("weights split tuned.pte -o t.pte --base base.pte", "not a .ptd"),
        ("bench memory base.pte -m mlp", "not both"),
    ],
)
def test_mistakes_get_one_line(vkpte, command, message):
    result = vkpte(*command.split())
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_an_input_file_is_never_unpickled(vkpte):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    np.save("trap.npy", np.array([Trap()]), allow_pickle=True)
    np.savez("trap.npz", x=np.array([Trap()]))
    for name in ("trap.npy", "trap.npz"):
        assert "cannot read its arrays" in vkpte("run", "base.pte", "-i", name).err
    assert not Path("sprung").exists()


def test_an_outputs_name_is_no_path(vkpte):
    model = Function(lambda x: {"../up": x + 1, "..\\down": x})
    vulkan_backend.export(model, (torch.ones(2, 3),), "m.pte")
    assert vkpte("run", "m.pte", "-i", "base.npy", "-o", "out.npz").status == 0
    assert list(np.load("out.npz")) == [".._up", ".._down"]


def in_a_process(*args, **environment):
    command = [sys.executable, *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_running_imports_no_torch():
    result = in_a_process("-X", "importtime", "-m", "vkpte", "run", "base.pte", "-i", "in.npz")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "numpy" in imported
    assert not imported & {"torch", "executorch"}


def test_no_driver_gets_one_line():
    nowhere = {"VK_ICD_FILENAMES": "absent.json", "VK_DRIVER_FILES": "absent.json"}
    result = in_a_process("-m", "vkpte", "run", "base.pte", "-i", "in.npz", **nowhere)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no Vulkan driver" in result.stderr


def test_a_shadowing_module_is_named(folder):
    (folder / "serialization.py").write_text("")
    result = in_a_process("-m", "vkpte", "devices")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"{folder / 'serialization.py'} hides" in result.stderr


def test_exact_keeps_a_gpu_from_rounding(vkpte, monkeypatch):
    monkeypatch.setenv("VKPTE_FORCE", "gpu")
    model, x = torch.nn.Linear(64, 64), torch.randn(32, 64)
    torch.export.save(torch.export.export(model, (x,)), "wide.pt2")
    np.save("x.npy", x)

    def answer(exporting, running):
        assert vkpte("export", "wide.pt2", "-o", "m.pte", "--quantize=int8", *exporting).status == 0
        assert vkpte("run", "m.pte", "-i", "x.npy", "-o", "y.npy", *running).status == 0
        with runtime_shim.load("m.pte") as program, program.internals() as internals:
            assert internals.model.metadata.int8_activations == (not exporting)
        return np.load("y.npy")

    exact = answer(["--exact"], [])
    np.testing.assert_array_equal(answer([], ["--exact"]), exact)
    if "dot" in open_device(None).limits.features:
        assert not np.array_equal(answer([], []), exact)
