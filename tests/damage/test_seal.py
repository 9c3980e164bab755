"""The digest of a file's non-weight bytes."""

import io
import shutil

import pytest

import runtime_shim
from serialization import IntegrityError, VkpteError, pte
from serialization.model import Model
from serialization.pte import seal
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from tests.comparing import assert_matches
from tests.compatibility.samples import RELEASES, load_calls

FOLDER = RELEASES / "0.1.0"


def flipped(content, position, bit=0):
    damaged = bytearray(content)
    damaged[position] ^= 1 << bit
    return damaged


def test_every_byte_of_the_structure_is_covered():
    content = (FOLDER / "cpu.pte").read_bytes()
    model = Model(content)
    for part in (model.program.table, *model.graphs, model.data["vkpte/metadata"]):
        for position in range(part.offset, part.offset + part.size):
            with pytest.raises(VkpteError):
                Model(flipped(content, position, position % 8))


def test_damage_to_the_mark_does_not_turn_the_check_off():
    content = (FOLDER / "vision.pte").read_bytes()
    damaged = flipped(content, content.index(seal.MARK))
    with pytest.raises(IntegrityError, match="promises is gone"):
        runtime_shim.load(damaged)
    ((_, inputs, expected),) = load_calls(FOLDER / "vision.pte")
    with runtime_shim.load(damaged, verify=False) as program:
        assert_matches(program.run(*inputs), expected)


def test_a_cpu_constant_is_checked_when_it_is_read(tmp_path, vkpte):
    content = (FOLDER / "cpu.pte").read_bytes()
    values = Model(content).program.methods["forward"].values
    constant = next(v.data for v in values if isinstance(v, pte.PteTensor) and v.data)
    (path := tmp_path / "m.pte").write_bytes(flipped(content, constant.offset))
    ((_, inputs, _),) = load_calls(FOLDER / "cpu.pte")
    with runtime_shim.load(path) as program, pytest.raises(IntegrityError, match="own digest"):
        program.run(*inputs)
    for command in (["verify", path], ["weights", "embed", path, "-o", tmp_path / "out.pte"]):
        assert "own digest" in vkpte(*command).err


def test_verify_says_which_files_have_a_digest(tmp_path, vkpte):
    path, bare = shutil.copy(FOLDER / "vision.pte", tmp_path), tmp_path / "bare.pte"
    with Model(path) as model:
        entries = [Entry.of(key, model.data[key]) for key in model.needed]
        rewrite_pte(file := io.BytesIO(), model.program, entries)
    bare.write_bytes(file.getvalue())
    assert vkpte("verify", bare, "--json").json["sealed"] is False
    assert "Unverified: the program" in vkpte("verify", bare).out
    assert vkpte("weights", "split", path, "-o", tmp_path / "split.pte").status == 0
    for sealed in (path, tmp_path / "split.pte"):
        assert vkpte("verify", sealed, "--json").json["sealed"] is True
