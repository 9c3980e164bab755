"""That the language benchmarks measure what they say. No test asserts a target."""

import sys

import pytest

from vkpte.bench.llama_shapes import build
from vkpte.doctor import speed as roofline


@pytest.mark.parametrize(("name", "count"), [("llama-1b", 1235814400), ("llama-3b", 3212749824)])
def test_the_shapes_have_llamas_parameter_counts(name, count):
    assert sum(parameter.numel() for parameter in build(name).parameters()) == count


@pytest.mark.slow
def test_speed_covers_each_weight_type(chat, vkpte, monkeypatch):
    monkeypatch.setattr(roofline, "_stream_bytes", lambda _: 2**22)
    monkeypatch.delenv("VKPTE_STOCK_RUNTIME", raising=False)
    options = ["-l", chat.parent, "--runs", 1, "--no-llama-cpp", "--json"]
    (result,) = vkpte("bench", "speed", *options).json["generation"]
    *rows, eager = result["results"]
    ours, in_c = rows[::2], rows[1::2]
    assert [(row["runtime"], row["right"]) for row in in_c] == 4 * [("C player", True)]
    assert all(row["decode_tokens_per_processor_second"] > 0 for row in in_c)
    assert [row["weights"] for row in ours] == ["fp32", "bf16", "int8", "int4"]
    sizes = [row["weight_bytes"] for row in ours]
    assert sizes == sorted(set(sizes), reverse=True)
    assert all(row["bandwidth_share"] > 0 for row in ours)
    for row in ours:
        assert (row["gpu_kernels"] or row)["decode_tokens_per_processor_second"] > 0
    assert eager["decode_tokens_per_second"] > 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_generates_in_both_layouts_and_under_a_budget(vkpte):
    options = ["-m", "llama-2x256", "--memory-budget", "1MiB", "--json"]
    (result,) = vkpte("bench", "memory", *options).json["results"]
    assert len(result["runs"]) == 5
    assert result["runs"][-1]["variant"] == "C player"
    assert result["state_bytes"] == 2 * 2 * 2 * 256 * 64 * 2
    matrices = sum(p.numel() for p in build("llama-2x256").parameters() if p.dim() == 2)
    assert result["weight_bytes"] >= matrices * 5 // 8, "equal weights were stored once"
