"""That the benchmarks measure what they say. No test asserts a speed or a memory target."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import runtime_shim
from serialization import VkpteError
from vkpte.bench import c_player, runners, tables
from vkpte.doctor import speed as roofline


@pytest.fixture(autouse=True)
def _quick_and_alone(monkeypatch):
    monkeypatch.setattr(roofline, "_stream_bytes", lambda _: 2**20)
    monkeypatch.delenv("VKPTE_STOCK_RUNTIME", raising=False)


def test_speed_times_each_runtime(vkpte):
    result = vkpte("bench", "speed", "-m", "mlp-2x32", "--runs", 2, "--no-ncnn", "--json").json
    ours, eager, in_c = result["results"]
    assert [row["runtime"] for row in result["results"]] == ["vkpte", "eager", "C player"]
    assert in_c["right"] and in_c["first_answer_s"] > in_c["median_s"] > 0
    assert all(row["first_answer_processor_s"] > row["processor_s"] for row in (ours, in_c))
    assert eager["vkpte_ratio"] == ours["median_s"] / eager["median_s"]
    assert ours["first_answer_s"] > ours["median_s"]
    assert ours["kernels"][0]["shader"].startswith("gemm")
    for_gpus = ours["gpu_kernels"] or ours
    assert for_gpus["kernels"][0]["shader"] in ("gemm_subgroups", "gemm_team")
    assert for_gpus["processor_s"] > 0


def test_the_tables_are_printed_outside_a_checkout(vkpte, monkeypatch, tmp_path):
    monkeypatch.setattr(runners, "_PEERS", tmp_path / "absent")
    monkeypatch.setattr(c_player.shutil, "which", lambda _: None)
    monkeypatch.setenv("VKPTE_CACHE", str(tmp_path))
    speed = vkpte("bench", "speed", "-m", "mlp-1x8", "--runs", 1)
    assert "the C player is left out; it needs `cmake`" in speed.err
    assert "run this from a checkout" in speed.err
    assert all(word in speed.out for word in ("Median ms", "eager", "hot kernels", "Limits"))


@pytest.mark.parametrize("name", ["ncnn", "llama_cpp", "stock"])
def test_a_checkout_has_each_peer(name):
    peer = runners.peer(name)
    assert callable(peer.one_pass) and callable(peer.generation)
    assert peer.missing() == "" or "is left out" in peer.missing()


@pytest.mark.parametrize("runtime", ["vkpte", "C player"])
def test_speed_refuses_to_time_a_wrong_answer(vkpte, monkeypatch, runtime):
    wrong = [np.full((1, 8), np.nan)]
    if runtime == "vkpte":
        monkeypatch.setattr(runtime_shim.Program, "run", lambda *_, **__: wrong)
    else:
        monkeypatch.setattr(c_player.Process, "run", lambda *_: (1.0, wrong))
    result = vkpte("bench", "speed", "-m", "mlp-1x8", "--runs", 1, "--no-ncnn")
    assert (result.status, result.out) == (1, "")
    assert f"{runtime} is inf from eager, so its time is void" in result.err


@pytest.mark.usefixtures("folder")
def test_the_c_players_error_is_passed_on(tmp_path):
    plan = tmp_path / "base.plan"
    compiled = c_player.compile_for(c_player.build(), Path("base.pte"), plan, "forward", None)
    (process := c_player.Process(compiled)).open()
    with pytest.raises(VkpteError, match="C player cannot run the model: method 'forward'"):
        process.run([np.zeros(3, bool)])
    process.close()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("folder")
def test_memory_measures_every_variant_and_plots(vkpte, capsys, monkeypatch):
    options = ["-i", "in.npz", "--memory-budget", "1MiB", "--plot", "m.png", "--json"]
    report = vkpte("bench", "memory", "base.pte", *options).json
    (result,) = report["results"]
    *runs, in_c = result["runs"]
    assert in_c["variant"] == "C player" and in_c["error"] <= 1e-3
    assert in_c["added_rss"] == in_c["peak_rss"] - report["trivial"]["c_player"]["peak_rss"]
    # Before the driver is opened, a process without Python is smaller than any with it.
    assert 0 < in_c["stages"][0]["rss"] < min(in_c["peak_rss"], runs[0]["stages"][0]["rss"])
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
    tables.print_memory([result], report["trivial"])
    assert re.search(r"1\.250\W+777\.0", capsys.readouterr().out)
