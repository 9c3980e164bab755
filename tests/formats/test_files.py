"""Byte ranges, atomic writes, metadata and .ptd files."""

import hashlib
import io
import json
import os

import pytest
from flatbuffers import Builder

from serialization import (
    ByteRange,
    FileError,
    FormatError,
    MissingDataError,
    NamedDataMap,
    UnsupportedError,
)
from serialization.dtypes import ScalarType, TensorLayout
from serialization.extras.metadata import InputInfo, Metadata, MethodInfo, ObjectInfo
from serialization.io.atomic import AtomicGroup, atomic_write
from serialization.io.flatbuffer import Reader, add_numbers, add_tables
from serialization.pte.ptd import Entry, read_ptd, shard, write_ptd
from serialization.pte.reader import read_pte


@pytest.mark.parametrize("positional_reads", [True, False])
def test_ranges_read_only_their_window(tmp_path, monkeypatch, positional_reads):
    if not positional_reads:
        monkeypatch.delattr(os, "preadv", raising=False)
    content = os.urandom(3_000_000)
    path = tmp_path / "wéights with spaces.bin"
    path.write_bytes(content)
    window = ByteRange.open(path).slice(5, 2_500_000)
    assert window.read() == content[5:2_500_005]
    assert window.sha256() == hashlib.sha256(content[5:2_500_005]).hexdigest()
    with pytest.raises(FormatError, match="with spaces"):
        window.read_into(memoryview(bytearray(2)), 2_499_999)

    stamp = window.stamp()
    os.truncate(path, 100)
    assert window.stamp() != stamp
    with pytest.raises(FileError, match="truncated after it was opened"):
        window.read()
    window.close()
    with pytest.raises(FileError, match="closed"):
        window.slice(0, 1).read()


def test_a_failed_write_changes_nothing(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"old")
    with pytest.raises(FileError, match="b: cannot write: No space"), AtomicGroup() as group:
        with group.write(first) as file:
            file.write(b"new")
        with group.write(second):
            raise OSError(28, "No space left on device")
    assert (list(tmp_path.iterdir()), first.read_bytes()) == ([first], b"old")
    with atomic_write(first) as file:
        file.write(b"new")
    assert (list(tmp_path.iterdir()), first.read_bytes()) == ([first], b"new")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04....", "zip archive"),
        (b"....FT01", "it is a .ptd"),
        (b"....ET13", "its format is b'ET13'"),
    ],
)
def test_a_file_of_another_kind_is_named(content, message):
    with pytest.raises(FormatError, match=message):
        read_pte(ByteRange.from_bytes(content))


def test_a_small_file_cannot_decode_to_a_huge_one():
    builder = Builder()
    numbers = add_numbers(builder, "q", range(10_000))
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, numbers, 0)
    tables = add_tables(builder, [builder.EndObject()] * 10_000)
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, tables, 0)
    builder.Finish(builder.EndObject(), b"TEST")
    root = Reader(ByteRange.from_bytes(builder.Output()), b"TEST", "file").root
    with pytest.raises(FormatError, match="10000 rows; the limit is 9"):
        root.tables(0, 9, "rows")
    with pytest.raises(FormatError, match="more data than it holds"):
        [table.vector(0, "q") for table in root.tables(0, 10_000, "rows")]


def test_metadata_round_trips_and_older_or_extended_ones_open():
    metadata = Metadata(
        methods={"forward": MethodInfo([InputInfo("x", [1], [8]), InputInfo("n")], ["y"])},
        objects={"tokenizer": ObjectInfo("key")},
    )
    assert Metadata.from_bytes(metadata.to_bytes()) == metadata
    assert Metadata.from_bytes(b'{"version": 0, "later": 1}') == Metadata()
    with pytest.raises(UnsupportedError, match=r"version 2.*upgrade"):
        Metadata.from_bytes(b'{"version": 2, "methods": 3}')


@pytest.mark.parametrize(
    "content",
    [
        {"weights": {"key": "not a list"}},
        {"objects": {"name": {}}},
        {"version": None},
        *({"data_files": [name]} for name in ("../a.ptd", "/a.ptd", "a\\b.ptd", "C:a.ptd", "..")),
    ],
)
def test_bad_metadata_is_refused(content):
    with pytest.raises(FormatError):
        Metadata.from_bytes(json.dumps({"version": 1} | content).encode())


LAYOUT = TensorLayout(ScalarType.float16, (1, 2, 3, 4), (0, 2, 3, 1))
BLOBS = {"tensor": bytes(range(48)), "odd [b]size": b"abc", "empty": b""}


def ptd_bytes(entries):
    file = io.BytesIO()
    write_ptd(file, entries)
    return file.getvalue()


def test_flat_tensor_serializer_and_we_read_each_other():
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    ours = ptd_bytes(Entry.of(k, v, LAYOUT if k == "tensor" else None) for k, v in BLOBS.items())
    payload = FlatTensorSerializer().deserialize(Cord(ours))
    entries = payload.named_data
    assert {key: payload.buffers[entry.buffer_index] for key, entry in entries.items()} == BLOBS
    layout = entries["tensor"].tensor_layout
    assert (layout.scalar_type, layout.sizes, layout.dim_order) == (5, [1, 2, 3, 4], [0, 2, 3, 1])

    for content in (ours, bytes(FlatTensorSerializer().serialize(payload))):
        ptd = read_ptd(ByteRange.from_bytes(content))
        assert {key: blob.read() for key, blob in ptd.named_data.items()} == BLOBS
        assert all(blob.offset % 16 == 0 for blob in ptd.named_data.values())
        assert ptd.layouts == {"tensor": LAYOUT}


def test_shards_stay_within_their_bound():
    entries = [Entry.of(f"{n:064}", bytes(n * 37 % 900), None) for n in range(60)]
    shards = shard([*entries, Entry.of("large", bytes(9000))], 4096)
    assert [entry for part in shards[:-1] for entry in part] == entries
    assert max(len(ptd_bytes(part)) for part in shards[:-1]) <= 4096


def test_a_blob_of_the_wrong_size_is_an_error():
    with pytest.raises(FormatError, match="4 bytes, not 3"):
        ptd_bytes([Entry("key", 4, lambda file: file.write(b"abc"))])


def test_named_data_prefers_the_first_file_and_names_a_missing_key():
    first, second = ByteRange.from_bytes(b"1", "a.pte"), ByteRange.from_bytes(b"2", "b.ptd")
    data = NamedDataMap({"x": first}, {"x": second, "y": second})
    assert (dict(data), "z" in data, data.get("z")) == ({"x": first, "y": second}, False, None)
    with pytest.raises(MissingDataError, match=r"'z' in a\.pte, b\.ptd"):
        data["z"]
