"""Under a budget, only the experts and rows that are used are read."""

import numpy as np
import pytest
import torch
from torch import nn

from serialization import IntegrityError
from tests import harness
from tests.comparing import assert_within
from tests.export.checks import Model, weight_blobs
from tests.language import decoders
from vkpte.causal import export_causal
from vulkan_backend import export


def bytes_read(program, *inputs, **named):
    before = program.stats.weight_bytes_read
    outputs = program.run(*inputs, **named)
    return outputs[0], program.stats.weight_bytes_read - before


@pytest.mark.parametrize(("kind", "device"), [(None, "native"), ("int4", "discrete")])
def test_two_of_sixteen_experts(kind, device, tmp_path):
    model = decoders.model_of("mixtral", num_local_experts=16, intermediate_size=256)
    options = {"max_context": 16, "forward": False, "quantize": kind}
    report, force = (
        export_causal(model, None, tmp_path / "m.pte", **options),
        harness.DEVICES[device],
    )
    with (
        harness.load(report.path, force) as whole,
        harness.load(report.path, force, memory_budget=report.weight_bytes // 4) as program,
    ):
        calls = [([[7, 8, 9, 10]], range(4)), *(([[11 * at]], [at]) for at in range(4, 8))]
        for ids, positions in calls:
            logits, read = bytes_read(program, ids, list(positions), method="decode")
            assert np.array_equal(logits, whole.run(ids, list(positions), method="decode")[0])
            assert len(positions) > 1 or read <= report.weight_bytes * 2 / 16
        reads = [bytes_read(program, *calls[-1], method="decode")[1] for _ in range(6)]
        assert reads[-1] == 0, "the experts that are hot stay"


@pytest.mark.parametrize(
    ("kind", "dtype", "device"),
    [(None, torch.bfloat16, "least Vulkan"), ("int8", None, "native"), ("int4", None, "discrete")],
)
def test_only_the_blocks_of_a_table_that_are_asked_for(kind, dtype, device, tmp_path):
    rows = 12_001 if kind is None else 40_001
    table, ids = nn.Embedding(rows, 256, dtype=dtype).eval(), torch.tensor([[rows - 1, 3, 4]])
    report, force = (
        export(table, (ids,), tmp_path / "m.pte", quantize=kind),
        harness.DEVICES[device],
    )
    with (
        harness.load(report.path, force) as whole,
        harness.load(report.path, force, memory_budget=4 << 20) as program,
    ):
        for ids, blocks in ([[rows - 1, 3, 4]], 2), ([[5, 3, 4]], 0), ([[6000, 0, 9000]], 2):
            got, read = bytes_read(program, ids)
            assert np.array_equal(got, whole.run(ids)[0])
            assert_within([got], table(torch.tensor(ids)), 0.15 if kind else 0)
            assert read <= blocks * report.weight_bytes / 15


def test_what_is_read_is_checked(tmp_path):
    table = nn.Embedding(5000, 256).eval()
    path = export(table, (torch.tensor([0]),), tmp_path / "m.pte").path
    harness.flip_a_bit(path, "weight")  # In the first block.
    with harness.load(path, memory_budget=4 << 20) as program, harness.load(path) as whole:
        assert_within(program.run([4999]), table.weight[-1:], 0)
        for each, row in (program, 0), (whole, 4999):
            with pytest.raises(IntegrityError, match="'weight' does not match"):
                each.run([row])


def test_a_table_that_another_method_multiplies_is_stored_whole_and_once(tmp_path):
    table = nn.Embedding(5000, 256).eval()
    methods = {"embed": table, "score": Model(lambda m, x: x @ m.table.weight.T, table=table)}
    inputs = {"embed": (torch.tensor([0]),), "score": (torch.ones(1, 256),)}
    export(methods, inputs, tmp_path / "m.pte")
    assert [blob.size for blob in weight_blobs(tmp_path / "m.pte").values()] == [5000 * 1024]
