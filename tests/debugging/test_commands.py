"""`vkpte compare`, `profile`, `inspect` and `run --capture`."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.debugging.faults import HOSTILE, wrong_kernel
from tests.harness import DEVICES
from tests.stock.exporting import stock_export

pytestmark = pytest.mark.usefixtures("folder")


def divergence(result):
    found = json.loads(result.out)["first_divergence"]
    assert result.status == (found is not None)
    return found and (found["module"], found["operator"])


FAULT = HOSTILE, "aten.linear.default"


def test_compare_names_the_layer_and_exits_with_one(vkpte):
    assert divergence(vkpte("compare", "model.pt2", "good.pte", "-i", "in.npz", "--json")) is None
    assert divergence(vkpte("compare", "model.pt2", "bad.pte", "-i", "in.npz", "--json")) == FAULT
    result = vkpte("compare", "model.pt2", "bad.pte", "--inputs", "in.npz")
    assert f"First divergence: aten.linear.default in {HOSTILE!r}" in result.out.splitlines()[-1]


def test_an_edited_file_keeps_its_debug_information(vkpte):
    Path("edited.pte").write_bytes(Path("good.pte").read_bytes().replace(b".relu.", b".tanh."))
    command = "compare", "model.pt2", "edited.pte", "-i", "in.npz", "--json"
    assert "damaged" in vkpte(*command).err
    assert divergence(vkpte(*command, "--no-verify")) == ("act", "aten.tanh.default")


def test_a_capture_is_compared_with_a_model_a_capture_or_this_device(vkpte, monkeypatch):
    assert vkpte("run", "good.pte", "-i", "in.npz", "--capture", "here.npz").status == 0
    with monkeypatch.context() as patch:
        patch.setenv("VKPTE_FORCE", DEVICES["discrete"])
        vkpte("run", "good.pte", "-i", "in.npz", "--capture", "there.capture")
        with wrong_kernel("good.pte", HOSTILE, "linear", only_fused=True):
            vkpte("run", "good.pte", "-i", "in.npz", "--capture", "broken.npz")
    for reference in "model.pt2", "here.npz":
        assert divergence(vkpte("compare", reference, "there.capture", "--json")) is None
        result = vkpte("compare", reference, "broken.npz", "--json")
        assert divergence(result) == FAULT
        assert sum(row["diverges"] for row in json.loads(result.out)["operators"]) == 1
    assert divergence(vkpte("compare", "here.npz", "good.pte", "--json")) is None
    assert divergence(vkpte("compare", "here.npz", "bad.pte", "--json")) == FAULT


def test_a_stock_made_file_is_captured_call_by_call(vkpte):
    np.save("x.npy", x := np.load("in.npz")["input"])
    stock_export(torch.export.load("model.pt2").module(), (torch.from_numpy(x),), Path())
    vkpte("run", "stock.pte", "-i", "x.npy", "--capture", "right.npz")
    with wrong_kernel("stock.pte", None, "softmax"):
        vkpte("run", "stock.pte", "-i", "x.npy", "--capture", "wrong.npz")
    result = vkpte("compare", "right.npz", "wrong.npz", "--json")
    assert divergence(result) == (None, "aten._softmax.default")
    assert len(json.loads(result.out)["operators"]) >= 6
    assert divergence(vkpte("compare", "model.pt2", "right.npz", "--json")) is None


def test_capturing_comparing_captures_and_profiling_need_no_torch():
    script = """
import sys
from vkpte.cli import app
for line in ("run good.pte -i in.npz --capture a.npz", "compare a.npz a.npz --html a.html",
             "profile good.pte --html b.html", "inspect good.pte --html c.html"):
    assert not app(line.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_profile_writes_a_trace_whose_slices_nest(vkpte):
    report = vkpte("profile", "good.pte", "-i", "in.npz", "--trace", "t.json", "--json").json
    assert [call["module"] for call in report["calls"]] == ["first", HOSTILE, "last", "<script>"]
    assert all(call["gflops"] > 0 < call["gbps"] for call in report["calls"])
    events = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    setup, calls, parts = (
        [e for e in events if e["cat"] == c] for c in ("setup", "call", "dispatch")
    )
    assert {"compile", "prepack"} <= {event["name"] for event in setup}
    assert [(e["ts"], e["dur"]) for e in calls] == [(e["ts"], e["dur"]) for e in parts]
    assert sum(e["dur"] for e in calls) == pytest.approx(report["gpu_seconds"] * 1e6, abs=0.01)
    assert "GFLOP/s" in vkpte("profile", "good.pte", "--runs", "1").out


def test_inspect_needs_no_device(vkpte):
    nowhere = {"VK_ICD_FILENAMES": "absent.json", "VK_DRIVER_FILES": "absent.json"}
    command = [sys.executable, "-m", "vkpte", "inspect", "good.pte", "--json"]
    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | nowhere)
    summary = json.loads(done.stdout)
    (method,), items = summary["methods"], summary["weights"]["items"]
    assert [(part["calls"], part["first_module"]) for part in method["partitions"]] == [
        (6, "first")
    ]
    (shared,) = (item for item in items if item["shared"])
    assert (sorted(shared["names"]), shared["calls"]) == (["first.weight", "last.weight"], 2)
    assert method["predicted_memory"]["weight_bytes"] == summary["weights"]["bytes"]
    text = vkpte("inspect", "good.pte", "--html", "page.html").out
    assert "C++ runtime" in Path("page.html").read_text()
    assert "Predicted peak device memory" in text
    assert ("cannot run it" in text) != summary["stock_runtime"]["runs"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare model.pt2 good.pte", "give --inputs; good.pte takes input"),
        ("compare good.pte good.pte -i in.npz", "the model comes first"),
        ("compare absent.pt2 good.pte -i in.npz", "absent.pt2: no such file"),
        ("compare model.pt2 in.npz", "in.npz: not a whole capture"),
        ("compare model.pt2 cut.npz", "cut.npz: not a whole capture"),
        ("compare a.npz hollow.npz", "hollow.npz: not a whole capture"),
        ("compare a.npz b.npz", "made from other inputs"),
        ("compare a.npz a.npz --method decode", "is of the method 'forward'"),
        ("compare a.npz a.npz --tolerance 0", "give a positive number"),
        ("compare a.npz a.npz --html absent/a.html", "does not exist"),
        ("profile good.pte --method decode", "no method 'decode'"),
        ("profile good.pte --trace good.pte", "named twice"),
        ("run good.pte -i in.npz --capture in.npz", "named twice"),
        ("inspect good.pte --html .", "it is a folder"),
    ],
)
def test_mistakes_get_one_line(vkpte, command, message):
    np.savez("other.npz", input=np.load("in.npz")["input"] + 1)
    vkpte("run", "good.pte", "-i", "in.npz", "--capture", "a.npz")
    vkpte("run", "good.pte", "-i", "other.npz", "--capture", "b.npz")
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:-40])
    with zipfile.ZipFile("a.npz") as whole, zipfile.ZipFile("hollow.npz", "w") as hollow:
        hollow.writestr("capture.json", whole.read("capture.json"))
    result = vkpte(*command.split())
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
