"""Reading and rewriting .pte files, on programs that ExecuTorch's own Vulkan exporter wrote."""

import io
import os
import random
import struct

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary

from serialization import ByteRange, FormatError, VkpteError
from serialization.inline_layout import write_inline
from serialization.model import Model
from serialization.pte.ptd import Entry, write_ptd
from serialization.pte.reader import read_pte
from serialization.pte.writer import rewrite_pte


class Mixed(torch.nn.Module):
    """One delegate with named weights, and a CPU operator with a constant."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 8)
        self.scale = torch.nn.Parameter(torch.arange(8.0))

    def forward(self, x):
        return torch.atan2(self.linear(x), self.scale)


@pytest.fixture(scope="module", params=[True, False], ids=["segments", "inline blobs"])
def stock(request):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    model = Mixed()
    program = torch.export.export(model, (torch.ones(2, 4),))
    lowered = to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    config = ExecutorchBackendConfig(extract_delegate_segments=request.param)
    return model, bytes(lowered.to_executorch(config).buffer), request.param


def raw(tensor):
    return tensor.detach().numpy().tobytes()


def rewritten(content, entries):
    file = io.BytesIO()
    rewrite_pte(file, read_pte(ByteRange.from_bytes(content)), entries)
    return file.getvalue()


def test_we_read_stock_files(stock):
    module, content, _ = stock
    model = Model(content)
    method = model.program.methods["forward"]
    assert method.operators == ["aten::atan2.out"]
    assert [v.data.read() for v in method.values if getattr(v, "data", None)] == [raw(module.scale)]
    (source,) = model.graphs.values()
    assert "aten.linear.default" in [call.name for call in source.graph.chain]
    weights = {model.data[key].read() for key in model.needed}
    assert weights == {raw(module.linear.weight), raw(module.linear.bias)}


def test_rewriting_changes_only_the_named_data(stock):
    _, content, _ = stock
    once = rewritten(content, [Entry.of("a", b"abc"), Entry.of("b", b"de")])
    theirs = deserialize_pte_binary(once)
    assert theirs.program == deserialize_pte_binary(content).program
    store = theirs.named_data
    assert {k: store.buffers[e.buffer_index] for k, e in store.pte_data.items()} == {
        "a": b"abc",
        "b": b"de",
    }
    assert all(blob.offset % 16 == 0 for blob in Model(once).data.values())
    assert rewritten(once, [Entry.of("a", b"abc"), Entry.of("b", b"de")]) == once


def test_the_inline_layout_holds_the_same_constants(stock):
    _, content, in_segments = stock
    model, file = Model(content), io.BytesIO()
    if not in_segments:
        with pytest.raises(VkpteError, match="in segments"):
            write_inline(file, model)
        return
    write_inline(file, model)
    inline = Model(file.getvalue())
    (before,), (after,) = model.graphs.values(), inline.graphs.values()
    assert not inline.data
    assert [after.inline.slice(c.offset, c.length).read() for c in after.graph.constants] == [
        model.data[c.named_key].read() for c in before.graph.constants
    ]


def test_truncation_is_found_at_open(stock):
    _, content, _ = stock
    for size in range(0, len(content), 7):
        with pytest.raises(FormatError):
            Model(content[:size])


def test_damaged_files_raise_only_our_errors(stock):
    """Set VKPTE_FUZZ to a larger count for a long run."""
    _, content, _ = stock
    weights = io.BytesIO()
    write_ptd(weights, [Entry.of(key, blob) for key, blob in Model(content).data.items()])
    pair = [rewritten(content, []), weights.getvalue()]
    generator, refused = random.Random(0), 0
    count = int(os.environ.get("VKPTE_FUZZ", 1500))
    for _ in range(count):
        files = [bytearray(item) for item in pair]
        victim = generator.choice([files[0], files[0], files[1]])
        for _ in range(generator.randint(1, 3)):
            # Offsets, counts and indices are aligned words, and most often wrong at the edges.
            position = generator.randrange(len(victim) // 4) * 4
            (word,) = struct.unpack_from("<I", victim, position)
            edges = [0, 1, 2**31 - 1, 2**31, -1, -4, word + 1, word - 4, len(victim)]
            new = generator.choice([*edges, word ^ 1 << generator.randrange(32)])
            struct.pack_into("<I", victim, position, new % 2**32)
        try:
            Model(files[0], [files[1]]).require_data()
        except VkpteError:
            refused += 1
    assert count / 10 < refused < count
