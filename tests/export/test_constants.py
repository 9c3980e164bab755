"""Weights as users have them, and what folding may and may not do to them."""

import hashlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.checks import Model, check, graphs, metadata, weight, weight_blobs

rn = torch.randn

STORED = {
    "slice": lambda: rn(9, 8)[2:6, 1:6],
    "row of a larger storage": lambda: rn(3, 4, 5)[1],
    "transposed": lambda: rn(5, 4).t(),
    "expanded": lambda: rn(1, 5).expand(4, 5),
    "channels last": lambda: rn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "one strided element": lambda: rn(3, 3)[:1, 1],
    "scalar": lambda: rn(()),
    "bool": lambda: rn(4, 5) > 0,
    "int8": lambda: torch.randint(-128, 128, (4, 5), dtype=torch.int8),
    "int64": lambda: torch.randint(-999, 999, (4, 5)),
    "float16": lambda: rn(4, 5).half(),
    "bfloat16": lambda: rn(4, 5).bfloat16(),
    "negative zero": lambda: torch.full((4, 5), -0.0),
    "larger than a chunk": lambda: rn(5, 4, 15000, 1).permute(2, 3, 1, 0),
}


@pytest.mark.parametrize("kind", STORED)
def test_a_constant_is_stored_as_its_own_elements(kind, tmp_path):
    tensor = STORED[kind]()
    report = check(tmp_path, Model(lambda m, x: x * m.c, c=tensor), rn(4, 5))
    own = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    ((key, blob),) = weight_blobs(report.path).items()
    assert blob.read() == own.tobytes()
    assert (key, blob.offset % 16) == (hashlib.sha256(own).hexdigest(), 0)
    assert metadata(report.path).weights == {key: ["c"]}


def test_empty_and_returned_constants(tmp_path):
    model = Model(lambda m, x: (torch.cat([x, m.none]) * m.c, m.c, m.c), c=rn(5), none=rn(0, 5))
    report = check(tmp_path, model, rn(2, 5))
    assert ["c"] in metadata(report.path).weights.values()


def test_a_model_of_constants_alone(tmp_path):
    check(tmp_path, Model(lambda m, x: (m.c.sin() + torch.arange(5), x), c=rn(5)), rn(2))


def test_a_tensor_made_in_forward(tmp_path):
    check(tmp_path, Model(lambda m, x: x * torch.tensor([1.0, -0.0, 3.0]) + 0.5), rn(2, 3))


def test_equal_bytes_are_stored_once(tmp_path):
    a = weight(4, 4)
    model = Model(lambda m, x: x @ m.a.T + m.b.view(4, 4), a=a, b=a.detach().flatten().clone())
    report = check(tmp_path, model, rn(4, 4))
    assert list(metadata(report.path).weights.values()) == [["a", "b"]]


@pytest.mark.parametrize("head", [F.linear, lambda h, w: h @ w.T], ids=["linear", "matmul"])
def test_a_tied_head_reads_the_embedding_table(head, tmp_path):
    table = nn.Embedding(600, 40)
    model = Model(lambda m, x: head(m.table(x), m.head), table=table, head=table.weight)
    report = check(tmp_path, model, torch.randint(600, (2, 3)))
    assert report.weight_bytes == table.weight.nbytes
    assert report.delegated["aten.linear.default"] == 1


def test_weight_norm_is_computed_at_export(tmp_path):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(90, 80, 3, bias=False))
    report = check(tmp_path, Model(lambda m, x: m.layer(x), layer=layer), rn(1, 90, 5))
    assert report.delegated == {"aten.convolution.default": 1}
    assert report.weight_bytes == layer.weight.nbytes


def test_a_chunked_weight_is_replaced_by_its_chunks(tmp_path):
    model = Model(lambda m, x: [F.linear(x, w) for w in m.w.chunk(3)], w=weight(600, 100))
    report = check(tmp_path, model, rn(2, 100))
    assert report.delegated == {"aten.linear.default": 3}
    assert report.weight_bytes == model.w.nbytes


def test_a_product_reads_a_widened_weight_as_it_is_stored(tmp_path):
    weights = {name: rn(200, 200).bfloat16() for name in "ab"}
    model = Model(lambda m, x: (x @ m.a.float().T, x @ m.b.float()), **weights)
    report = check(tmp_path, model, rn(2, 200))
    assert report.delegated == {"aten.linear.default": 2, "vkpte.bfloat16_bits.default": 2}
    assert report.weight_bytes == 2 * model.a.nbytes


GROWING = {
    "expand": lambda m, x: x + m.row.expand(300, 200) * 2,
    "outer product": lambda m, x: x + m.row[:, None][:1].repeat(300, 1) * m.row,
    "widening cast": lambda m, x: x + m.codes.float(),
    "two versions": lambda m, x: x * (m.big + 1) + (m.big * 2),
    "used as it is too": lambda m, x: x * m.big + m.big.sin(),
    "made from nothing": lambda m, x: x + torch.ones(300, 200).triu(),
}


@pytest.mark.parametrize("kind", GROWING)
def test_folding_never_multiplies_large_data(kind, tmp_path):
    codes = torch.randint(-9, 9, (300, 200), dtype=torch.int8)
    model = Model(GROWING[kind], row=rn(200), big=rn(300, 200), codes=codes)
    report = check(tmp_path, model, rn(300, 200))
    used = {name for names in metadata(report.path).weights.values() for name in names}
    assert report.weight_bytes <= 8192 + sum(getattr(model, name).nbytes for name in used)


def test_a_weight_in_two_partitions_is_stored_once(tmp_path):
    def body(m, x):
        return F.linear(torch.lgamma(F.linear(x, m.w).abs() + 1), m.w)

    report = check(tmp_path, Model(body, w=weight(6, 6)), rn(2, 6), cpu=["aten.lgamma.default"])
    first, second = graphs(report.path)
    assert first.constants == second.constants
    assert report.weight_bytes == 6 * 6 * 4


def test_bfloat16_layers_keep_their_bytes(tmp_path):
    model = nn.Sequential(nn.Linear(16, 8), nn.LayerNorm(8)).bfloat16()
    wrapped = Model(lambda m, x: m.net(x.bfloat16()), net=model)
    # Eager rounds each layer's result to 8 bits.
    report = check(tmp_path, wrapped, rn(3, 16), tolerance=2**-6)
    assert report.weight_bytes <= sum(parameter.nbytes for parameter in model.parameters())


def test_a_cast_to_bfloat16_rounds(tmp_path):
    model = Model(lambda m, x, n: (x.bfloat16().float(), n.bfloat16().float()))
    check(tmp_path, model, rn(9), torch.arange(1000, 1009), tolerance=0)
