"""Loops, sizes that depend on data, and code that tracing would refuse. None needs torch to run."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization import ExportError, InputError, UnsupportedError
from tests.comparing import assert_matches
from tests.export.checks import Model, check, check_without_torch
from vulkan_backend import export

rn = torch.randn
NONZERO = ["aten.nonzero.default"]


def halving(m, x):
    def step(count, y):
        return count + 1, m.layer(y).tanh() * y / 2

    count, y = torch.while_loop(lambda _, y: y.abs().amax() > 0.1, step, (torch.tensor(0), x * 2))
    return count, y + x


def nested(m, x):
    def outer(n, y):
        def inner(z):
            return (torch.cond(z.sum() > 0, lambda v: v * 2, lambda v: v.abs() + x.abs(), (z,)),)

        (z,) = torch.while_loop(lambda z: z.sum() < 20 * n, inner, (y,))
        return n + 1, m.layer(z)

    return torch.while_loop(lambda n, _: n < 4, outer, (torch.tensor(1), x * 2))


@pytest.mark.parametrize("body", [halving, nested])
def test_while_loops(body, tmp_path):
    torch.manual_seed(0)
    model, later = Model(body, layer=nn.Linear(4, 4)), [(rn(2, 4) / 999,), (rn(5, 4) * 50,)]
    dynamic = [{0: Dim.DYNAMIC(max=5)}]
    check_without_torch(tmp_path, model, rn(3, 4), later=later, dynamic=dynamic)


def test_loops_that_are_refused(tmp_path, monkeypatch):
    model = Model(lambda m, x: torch.while_loop(lambda y: y.sum() < 9, lambda y: (y - 1,), (x,)))
    with pytest.raises(ExportError, match="while_loop in"):
        export(model, (rn(3),), tmp_path / "m.pte", target="stock")
    monkeypatch.setattr("runtime_shim.host.interpreter.MAX_INSTRUCTIONS_PER_RUN", 500)
    path = export(model, (rn(3),), tmp_path / "m.pte").path
    with runtime_shim.load(path) as program, pytest.raises(UnsupportedError, match="at the limit"):
        program.run(-torch.ones(3))


MASKED = {
    "a new axis": lambda m, x: x[x > 0][None],
    "rows, then a layer": lambda m, x: m.layer(x[x[:, 0] > 0]).softmax(-1).sum(0),
    "columns": lambda m, x: x[:, x[0] > 0].t().flip(0),
    "twice": lambda m, x: (y := x.masked_select(x[0] > 0))[y > 0.5].sort()[0],
    "squeezed": lambda m, x: x[(x[:, 0] > 0).nonzero().squeeze()].view(-1, 2).sum(0),
    "where": lambda m, x: torch.cat([x[torch.where(x > 0)], x[0]]),
}


@pytest.mark.parametrize("kind", MASKED)
def test_work_after_a_mask_is_on_the_gpu(kind, tmp_path):
    one = -torch.ones(3, 4)
    one[0, 0] = 1
    later = [(x,) for x in (rn(3, 4).abs(), -torch.ones(3, 4), one)]
    model = Model(MASKED[kind], layer=nn.Linear(4, 2))
    check_without_torch(tmp_path, model, rn(3, 4), later=later, cpu=NONZERO)


def slow_nms(boxes, scores, iou_threshold):
    def overlap(a, b):
        shared = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for at in scores.argsort(descending=True, stable=True).tolist():
        kept += [at] * all(overlap(boxes[at], boxes[other]) <= iou_threshold for other in kept)
    return torch.tensor(kept, dtype=torch.int64)


def detector():
    """torchvision does not import beside a CPU build of torch, so its operator is defined here."""
    if not hasattr(torch.ops.torchvision, "nms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        nms = torch.library.custom_op("torchvision::nms", slow_nms, mutates_args=(), schema=schema)
        size = torch.library.get_ctx
        nms.register_fake(lambda x, *_: x.new_empty(size().new_dynamic_size(), dtype=torch.int64))

    def detect(m, boxes, scores):
        boxes, scores = boxes[likely := scores > 0], scores[likely]
        kept = torch.ops.torchvision.nms(boxes, scores, 0.3)
        return boxes[kept] * 2, scores[kept].sigmoid()

    return Model(detect)


def test_a_detectors_filter(tmp_path):
    corners = torch.rand(40, 2) * 3
    boxes, cpu = torch.cat([corners, corners + 1], 1), [*NONZERO, "torchvision.nms.default"]
    later = [(boxes, rn(40) + shift) for shift in (9, -9)]
    check_without_torch(tmp_path, detector(), boxes, rn(40), later=later, cpu=cpu)


def test_a_transformer_with_masks(tmp_path):
    def body(m, x, mask, padding):
        return m.decoder(x, m.encoder(x, mask), mask, memory_key_padding_mask=padding)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True), 1)
    causal, padding = torch.ones(4, 4).triu(1).bool(), torch.tensor([[False] * 3 + [True]])
    model, later = Model(body, encoder=encoder, decoder=decoder), [(rn(1, 4, 8), causal.T, padding)]
    check_without_torch(tmp_path, model, rn(1, 4, 8), causal, padding, later=later)


def test_plain_dataclasses(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        low: torch.Tensor
        high: torch.Tensor
        note: None = None

    @dataclasses.dataclass
    class Found:
        ends: Pair
        total: torch.Tensor

    model = Model(lambda m, x: Found(Pair(x.low - 1, x.high + 1), x.low + x.high))
    given = Pair(rn(2), rn(2))
    with runtime_shim.load(export(model, (given,), tmp_path / "m.pte").path) as program:
        signature, found = program.signature(), model(given)
        assert [spec.name for spec in signature.inputs] == ["inputs_0_low", "inputs_0_high"]
        assert [spec.name for spec in signature.outputs] == ["ends_low", "ends_high", "total"]
        expected = [found.ends.low, found.ends.high, found.total]
        assert_matches(program.run(given.low, given.high), expected, 1e-6)
    assert not model._forward_hooks
    torch.export.register_dataclass(Pair)


def test_frames_repeated_by_their_counts(tmp_path):
    def body(m, x, counts):
        frames = x.repeat_interleave(counts, 1)
        torch._check(frames.shape[1] <= 40, lambda: "over 40 frames")
        return m.mix(frames)

    model, counts = Model(body, mix=nn.Linear(3, 2)), torch.tensor([2, 0, 5, 1])
    later = [(rn(2, 4, 3), each) for each in (counts * 5, counts * 0)]
    cpu = ["aten.repeat_interleave.Tensor"]
    report = check_without_torch(tmp_path, model, rn(2, 4, 3), counts, later=later, cpu=cpu)
    with runtime_shim.load(report.path) as program:
        for wrong, words in (-counts, "must not be negative"), (counts * 6, "over 40 frames"):
            with pytest.raises(InputError, match=words):
                program.run(rn(2, 4, 3), wrong)


def test_repeats_of_a_known_total_stay_on_the_gpu(tmp_path):
    model = Model(lambda _, x, counts: x.repeat_interleave(counts, 0, output_size=7))
    counts, later = torch.tensor([0, 2, 0, 5, 0]), [(rn(5, 2), torch.tensor([3, 1, 1, 1, 1]))]
    report = check(tmp_path, model, rn(5, 2), counts, later=later)
    with runtime_shim.load(report.path) as program, pytest.raises(InputError, match="add up to"):
        program.run(rn(5, 2), counts + 1)


def test_wide_integers_in_loops_and_branches(tmp_path):
    def body(m, text):
        def step(at, value):
            mixed = torch.cond(at % 2 == 0, lambda v: v * 16777619, lambda v: v + 1, (value,))
            return at + 1, (mixed + text.sum()) % 2**40

        start = torch.tensor(0), text[0] + 1
        _, value = torch.while_loop(lambda at, _: at < 6, step, start)
        return value, value // 2**20

    text = torch.tensor([3, 200, 17])
    check_without_torch(tmp_path, Model(body), text, later=[(text * 5,)], cpu=None, tolerance=0)
