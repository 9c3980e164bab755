import os
import shutil
from pathlib import Path

import pytest

import runtime_shim
from serialization.pte.ptd import Entry, write_ptd
from vkpte.files.weight_files import open_weights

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


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def damage(source, target, text=None):
    """Flips a bit of `text`, or else of the file's first weight."""
    with open_weights(Path(source)) as weights:
        content = bytearray(Path(source).read_bytes())
        content[content.index(text) if text else weights[0].blob.offset] ^= 1
    Path(target).write_bytes(content)


@pytest.fixture
def apart(vkpte):
    """m.pte, the fine-tune, with its weights in m.ptd; and shards.pte, the base, in shards."""
    assert not vkpte("weights", "split", "tuned.pte", "-o", "m.pte").status
    sharded = vkpte("weights", "split", "base.pte", "-o", "shards.pte", "--shard-size", "33KiB")
    assert len(list(Path().glob("shards-*.ptd"))) == 2, sharded.err
    assert not vkpte("weights", "merge", "base.pte", "-o", "base.ptd").status
    os.mkdir("away")
    os.symlink("../m.ptd", "away/link.ptd")
    os.symlink("../m.pte", "away/link.pte")
    os.symlink(".", "here")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("weights diff base.pte m.pte -o m.ptd", "would drop 2 of its weights"),
        ("weights diff base.pte m.pte -o here/m.ptd", "would drop 2 of its weights"),
        ("weights diff base.pte away/link.pte -d away/link.ptd -o m.ptd", "would drop 2"),
        ("weights diff base.ptd m.pte -o base.ptd", "would drop 4 of its weights"),
        ("weights diff shards.pte m.pte -o shards-00001-of-00002.ptd", "would drop"),
        ("weights merge base.pte -o m.ptd", "m.pte needs 'head."),
        ("weights split base.pte -o base.pte --weights m.ptd", "m.pte needs 'head."),
        ("weights split m.pte -o new.pte --weights m.ptd --base base.ptd", "would drop 2"),
        ("weights split m.pte -o away/link.pte --weights m.ptd --base base.ptd", "would drop 2"),
        ("weights split m.pte -o m.ptd --weights new.ptd", "m.ptd is a .ptd file"),
        ("weights embed m.pte -o m.ptd", "m.ptd is a .ptd file"),
        ("inspect m.pte --html m.ptd", "m.ptd is a .ptd file"),
        ("inspect m.pte --html base.pte", "base.pte is a .pte file"),
        ("profile shards.pte --trace shards-00002-of-00002.ptd", "is a .ptd file"),
        ("run m.pte -i in.npz --capture m.ptd", "m.ptd is a .ptd file"),
        ("run m.pte -i x=base.npy --capture base.npy", "named twice"),
        ("compare base.pt2 m.pte -i in.npz --html m.ptd", "m.ptd is a .ptd file"),
        ("compare here m.pte --html base.pt2", "named twice"),
    ],
)
def test_an_output_that_is_still_needed_is_refused(vkpte, apart, command, message):
    before = contents()
    result = vkpte(*command.split())
    assert result.status == 1 and message in result.err
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "merge bad.ptd m.ptd -o m.ptd",
        "merge m.ptd bad.ptd -o new.ptd",
        "merge bad.ptd -o m.ptd",
        "split m.pte -o m.pte --base bad.ptd",
        "split m.pte -o m.pte -d bad.ptd",
        "embed m.pte -o m.pte -d bad.ptd",
        "embed bad.pte -o tuned.pte",
        "diff bad.ptd m.pte -o new.ptd",
        "diff m.pte bad.ptd",
    ],
)
def test_a_damaged_blob_is_never_trusted(vkpte, apart, command):
    damage("m.ptd", "bad.ptd")
    damage("tuned.pte", "bad.pte", b"cat dog fish")
    before = contents()
    result = vkpte("weights", *command.split())
    assert result.status == 1 and result.err.startswith("error: bad.pt")
    assert "does not match its SHA256" in result.err
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "split m.pte -o m.pte",
        "split m.pte -o m.pte --base base.ptd",
        "split m.pte -o here/m.pte --base base.ptd --shard-size 1KiB",
        "split m.pte -o new.pte --weights m.ptd",
        "embed m.pte -o m.pte",
        "merge m.ptd base.ptd -o m.ptd",
    ],
)
def test_a_rewrite_in_place_keeps_the_model_and_its_modes(vkpte, apart, command):
    modes = {"m.pte": 0o600, "m.ptd": 0o664}
    for name, mode in modes.items():
        os.chmod(name, mode)
    Path("m.replaced-by-hand.ptd").touch()
    assert vkpte("weights", *command.split()).status == 0
    assert vkpte("verify", "m.pte", "--json").json["verified"] == 5
    assert {name: os.stat(name).st_mode & 0o777 for name in modes} == modes
    assert Path("m.replaced-by-hand.ptd").exists()


def test_a_shared_file_keeps_the_weights_of_other_models(vkpte, apart):
    shutil.copy("m.pte", "away/m.pte")
    vkpte("weights", "merge", "m.ptd", "base.ptd", "-o", "away/m.ptd")
    refused = vkpte("weights", "split", "away/m.pte", "-o", "away/m.pte")
    assert "would drop 2 of its weights" in refused.err


def test_a_damaged_file_is_repaired_from_a_good_copy(vkpte, apart):
    damage("m.ptd", "m.ptd")
    assert vkpte("weights", "merge", "tuned.pte", "-o", "m.ptd").status == 0
    assert vkpte("verify", "m.pte").status == 0


def test_split_says_which_files_are_not_beside_its_output(vkpte, apart):
    result = vkpte("weights", "split", "m.pte", "-o", "away/new.pte", "--base", "base.ptd")
    assert result.status == 0
    assert result.err.count("note:") == 1 and "needs base.ptd" in result.err
