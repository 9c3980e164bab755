import os
from pathlib import Path

import pytest

import runtime_shim
from serialization.ptd import Entry, write_ptd

pytestmark = pytest.mark.usefixtures("folder")
BACKBONE_BYTES = 64 * 128 * 4


def test_list_gives_names_and_shapes(vkpte):
    listed = vkpte("weights", "list", "base.pte", "--json").json
    assert {item["names"][0]: item["shape"] for item in listed} == {
        "backbone.weight": [128, 64],
        "backbone.bias": [128],
        "head.weight": [3, 128],
        "head.bias": [3],
    }


def test_split_then_embed(vkpte, assert_runs):
    files = vkpte("weights", "split", "base.pte", "-o", "base.pte", "--json").json["files"]
    assert files == ["base.pte", "base.ptd"]
    assert os.path.getsize("base.pte") < BACKBONE_BYTES
    assert vkpte("verify", "base.ptd", "--json").json["verified"] == 4
    assert_runs("base.pte", "base.npy")

    os.mkdir("away")
    os.rename("base.ptd", "away/w.ptd")
    assert "put 'base.ptd' beside it" in vkpte("run", "base.pte", "-i", "in.npz").err
    assert vkpte("weights", "embed", "base.pte", "-d", "away/w.ptd", "-o", "whole.pte").status == 0
    assert_runs("whole.pte", "base.npy")
    with runtime_shim.load("whole.pte") as program:
        assert list(program.objects.values()) == [b"cat dog fish"]


def test_two_models_hold_their_backbone_once_on_disk(vkpte, assert_runs):
    os.mkdir("ship")
    vkpte("weights", "split", "base.pte", "-o", "ship/base.pte")
    vkpte("weights", "split", "tuned.pte", "-o", "ship/tuned.pte", "--base", "ship/base.ptd")
    assert sum(path.stat().st_size for path in Path("ship").iterdir()) < 1.5 * BACKBONE_BYTES
    assert_runs("ship/base.pte", "base.npy")
    assert_runs("ship/tuned.pte", "tuned.npy")

    before = Path("ship/base.ptd").read_bytes()
    overwriting = vkpte(
        "weights", "split", "tuned.pte", "-o", "ship/base.pte", "--base", "ship/base.ptd"
    )
    assert (overwriting.status, Path("ship/base.ptd").read_bytes()) == (1, before)


def test_diff_and_merge(vkpte, assert_runs):
    rows = vkpte("weights", "diff", "base.pte", "tuned.pte", "-o", "delta.ptd", "--json").json
    assert {row["names"][0]: row["status"] for row in rows} == {
        "backbone.weight": "same",
        "backbone.bias": "same",
        "head.weight": "changed",
        "head.bias": "changed",
    }
    assert "2 same, 2 changed, 0 added" in vkpte("weights", "diff", "base.pte", "tuned.pte").out
    merged = vkpte(
        "weights", "merge", "base.pte", "delta.ptd", "base.pte", "-o", "all.ptd", "--json"
    )
    assert merged.json["weights"] == 6
    vkpte("weights", "split", "tuned.pte", "-o", "tuned.pte")
    os.remove("tuned.ptd")
    os.remove("delta.ptd")
    Path("a damaged neighbour.ptd").write_bytes(b"nonsense")
    assert_runs("tuned.pte", "tuned.npy")


def test_keys_that_are_not_digests_are_compared_by_content(vkpte):
    for name, content in [("a.ptd", b"1"), ("b.ptd", b"2")]:
        with open(name, "wb") as file:
            write_ptd(file, [Entry.of("[bold]w", content)])
    assert "[bold]w" in vkpte("weights", "list", "a.ptd").out
    assert vkpte("weights", "diff", "a.ptd", "b.ptd", "--json").json[0]["status"] == "changed"
    assert "different data" in vkpte("weights", "merge", "a.ptd", "b.ptd", "-o", "c.ptd").err
    assert vkpte("verify", "a.ptd", "--json").json["unverified_keys"] == ["[bold]w"]
