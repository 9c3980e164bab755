"""That the benchmarks measure what they say. No test asserts a speed or a memory target."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import runtime_shim
from vkpte.bench import runners, tables
from vkpte.doctor import speed as roofline


@pytest.fixture(autouse=True)
def _quick_and_alone(monkeypatch):
    monkeypatch.setattr(roofline, "_stream_bytes", lambda _: 2**20)
    monkeypatch.delenv("VKPTE_STOCK_RUNTIME", raising=False)


def test_speed_times_both_runtimes(vkpte):
    result = vkpte("bench", "speed", "-m", "mlp-2x32", "--runs", 2, "--no-ncnn", "--json").json
    ours, eager = result["results"]
    assert (ours["runtime"], eager["runtime"]) == ("vkpte", "eager")
    assert eager["vkpte_ratio"] == ours["median_s"] / eager["median_s"]
    assert ours["first_answer_s"] > ours["median_s"]
    assert ours["kernels"][0]["shader"].startswith("gemm")
    for_gpus = ours["gpu_kernels"] or ours
    assert for_gpus["kernels"][0]["shader"] in ("gemm_subgroups", "gemm_team")
    assert for_gpus["processor_s"] > 0


def test_the_tables_are_printed_outside_a_checkout(vkpte, monkeypatch, tmp_path):
    monkeypatch.setattr(runners, "_PEERS", tmp_path / "absent")
    speed = vkpte("bench", "speed", "-m", "mlp-1x8", "--runs", 1)
    assert "run this from a checkout" in speed.err
    assert all(word in speed.out for word in ("Median ms", "eager", "hot kernels", "Limits"))


@pytest.mark.parametrize("name", ["ncnn", "llama_cpp", "stock"])
def test_a_checkout_has_each_peer(name):
    peer = runners.peer(name)
    assert callable(peer.one_pass) and callable(peer.generation)
    assert peer.missing() == "" or "is left out" in peer.missing()


def test_speed_refuses_to_time_a_wrong_answer(vkpte, monkeypatch):
    monkeypatch.setattr(runtime_shim.Program, "run", lambda *_, **__: [np.full((1, 8), np.nan)])
    result = vkpte("bench", "speed", "-m", "mlp-1x8", "--runs", 1, "--no-ncnn")
    assert (result.status, result.out) == (1, "")
    assert "its time is void" in result.err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("folder")
def test_memory_measures_every_variant_and_plots(vkpte, capsys, monkeypatch):
    options = ["-i", "in.npz", "--memory-budget", "1MiB", "--plot", "m.png", "--json"]
    (result,) = vkpte("bench", "memory", "base.pte", *options).json["results"]
    runs = result["runs"]
    assert [run["variant"] for run in runs] == [
        "named data",
        "budget 1.0 MiB",
        "inline, lazy",
        "inline, read whole",
    ]
    assert len({run["outputs_sha256"] for run in runs}) == 1
    assert runs[0]["stages"][-1]["device_bytes"] >= result["weight_bytes"] > 0
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setenv("COLUMNS", "200")
    runs[0] |= {"ratio": 1.25, "peak_rss": 777 * 2**20}
    tables.print_memory([result], 0)
    assert re.search(r"1\.250\W+777\.0", capsys.readouterr().out)
