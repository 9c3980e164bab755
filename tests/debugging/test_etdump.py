"""Our ETDump and ETRecord, as ExecuTorch's own Inspector reads them."""

import numpy as np
import pytest
import torch
from executorch.devtools import Inspector
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import runtime_shim
from runtime_shim.debugging.calls import call_table
from serialization import InputError
from serialization.model import Model as ModelFile
from tests.comparing import assert_within
from tests.debugging.faults import wrong_kernel
from tests.export.checks import Model
from vkpte.cli import run_app
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn


def network(on_cpu):
    """It has folded and decomposed operations, one with three results, and two outputs."""

    def body(m, x):
        hidden = m.norm(m.first(m.batch(m.conv(x)).flatten(2)))
        hidden = m.second(m.act(hidden))
        moved = (hidden * 9).long().gcd(m.six) + hidden if on_cpu else hidden
        return m.last(moved), hidden.softmax(-1)

    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(2, 4, 3), "batch": nn.BatchNorm2d(4), "first": nn.Linear(4, 16)}
    parts |= {"norm": nn.LayerNorm(16), "act": nn.Mish(), "second": nn.Linear(16, 16)}
    parts["batch"].running_mean += 1
    model = Model(body, **parts, last=nn.Linear(16, 3), six=torch.tensor([6]))
    return model.requires_grad_(False), rn(1, 2, 4, 4)


def record_by_export(model, x, folder, **options):
    export(model, (x,), folder / "m.pte", etrecord=folder / "m.etrecord", **options)


def record_by_partitioner(model, x, folder):
    traced = torch.export.export(model, (x,))
    edge = to_edge_transform_and_lower(
        traced, partitioner=[VulkanPartitioner()], generate_etrecord=True
    )
    program = edge.to_executorch()
    program.save(str(folder / "m.pte"))
    record = program.get_etrecord()
    record.update_representative_inputs([x])
    record.save(folder / "m.etrecord")


def inspect(folder, x, size=1 << 20, runs=1):
    options = {"enable_etdump": True, "debug_buffer_size": size}
    program = runtime_shim.Runtime.get().load_program(folder / "m.pte", **options)
    for _ in range(runs):
        outputs = program.load_method("forward").execute([x])
    program.write_etdump_result_to_file(folder / "m.etdp", folder / "m.bin")
    paths = {"etrecord": str(folder / "m.etrecord"), "debug_buffer_path": str(folder / "m.bin")}
    return Inspector(str(folder / "m.etdp"), **paths), [y.numpy() for y in outputs]


def gaps(inspector):
    table = inspector.calculate_numeric_gap("MSE")
    return [(row.aot_ops, row.gap[0]) for row in table.itertuples()]


def modules(event):
    stacks = filter(None, event.module_hierarchy.values())
    return {path for stack in stacks for path, _ in stack.values()}


@pytest.fixture(scope="module", params=[record_by_export, record_by_partitioner])
def recorded(request, tmp_path_factory):
    # ExecuTorch's verifier refuses `gcd`.
    model, x = network(on_cpu=request.param is record_by_export)
    request.param(model, x, folder := tmp_path_factory.mktemp("etdump"))
    return model, x, folder


def test_the_gap_is_near_zero_and_points_at_a_wrong_layer(recorded):
    model, x, folder = recorded
    inspector, outputs = inspect(folder, x)
    assert_within(outputs, model(x))
    assert_within([y.numpy() for y in inspector.event_blocks[-1].run_output], model(x))
    clean = gaps(inspector)
    assert max(gap for _, gap in clean) < 1e-10
    names = " ".join(name for ops, _ in clean for name in ops)
    assert all(name in names for name in ("conv", "linear", "softmax"))
    assert len(clean) >= 8
    with wrong_kernel(folder / "m.pte", "second", "linear"):
        inspector, _ = inspect(folder, x)
    table = inspector.calculate_numeric_gap("MSE")
    first = next(row for row in table.itertuples() if row.gap[0] > 1e-10)
    (event,) = (
        e
        for e in inspector.event_blocks[-1].events
        if e.name in first.runtime_ops and "second" in modules(e)
    )
    assert first.gap[0] > 1e-5 and "linear" in first.aot_ops[0] and event.is_delegated_op


def test_each_call_has_its_time_and_module(recorded):
    _, x, folder = recorded
    inspector, _ = inspect(folder, x, size=0, runs=3)
    (block,) = inspector.event_blocks
    calls = [event for event in block.events if event.is_delegated_op]
    assert {"conv", "batch", "first", "norm", "second", "last"} <= set().union(*map(modules, calls))
    assert all(len(e.perf_data.raw) == 3 and e.perf_data.min > 0 for e in calls)
    (whole,) = (event for event in block.events if event.name == "Method::execute")
    assert sum(event.perf_data.avg for event in calls) <= whole.perf_data.avg
    assert len(inspector.to_dataframe()) == len(block.events)


@pytest.mark.parametrize("options", [{}, {"target": "stock"}, {"debug_info": False}], ids=str)
def test_with_our_record_every_call_has_a_row(options, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Mish(), nn.Linear(8, 2))
    record_by_export(model.eval(), x := rn(3, 8), tmp_path, **options)
    found = gaps(inspect(tmp_path, x)[0])
    assert max(gap for _, gap in found) < 1e-10
    with ModelFile(tmp_path / "m.pte") as file:
        calls = call_table(file, "forward").calls
    # The stock target writes several calls for one node.
    assert len(found) >= 7 if options.get("target") else len(found) == len(calls)


def test_state_moves_on_once_for_each_run_and_loops_are_summed(tmp_path):
    def body(m, x):
        rows = torch._higher_order_ops.map(lambda row: row.sin() * 2, x)
        return m.total.add_(rows.sum(0)) * 3

    model, x = Model(body, total=torch.zeros(4)), rn(3, 4)
    record_by_export(model, x, tmp_path)
    assert max(gap for _, gap in gaps(inspect(tmp_path, x)[0])) < 1e-10
    _, outputs = inspect(tmp_path, x, size=0, runs=2)
    model(x)
    assert_within(outputs, model(x))


def test_the_command(folder):
    with pytest.raises(SystemExit) as stop:
        flags = "--etdump", "run.etdp", "--debug-buffer", "run.bin", "-o", "out.npy"
        run_app(["run", "good.pte", "-i", "in.npz", *flags])
    assert not stop.value.code
    (block,) = Inspector("run.etdp", debug_buffer_path="run.bin").event_blocks
    np.testing.assert_array_equal(block.run_output[0], np.load("out.npy"))
    calls = [event for event in block.events if event.is_delegated_op]
    assert [tuple(event.debug_data[0].shape) for event in calls] == [(4, 32)] * 6


def test_mistakes_are_named(folder):
    runtime, x = runtime_shim.Runtime.get(), rn(4, 32)
    with pytest.raises(InputError, match="needs enable_etdump"):
        runtime.load_program("good.pte", debug_buffer_size=64)
    with pytest.raises(InputError, match="debug_buffer_size is -1"):
        runtime.load_program("good.pte", enable_etdump=True, debug_buffer_size=-1)
    with pytest.raises(InputError, match="load with enable_etdump"):
        runtime.load_program("good.pte").write_etdump_result_to_file("a", "b")
    program = runtime.load_program("good.pte", enable_etdump=True, debug_buffer_size=64)
    with pytest.raises(InputError, match="a debug buffer of 4096 bytes"):
        program.load_method("forward").execute([x])
    with pytest.raises(InputError, match="run a method first"):
        program.write_etdump_result_to_file("a", "b")
    with pytest.raises(InputError, match="its own file"):
        export(nn.ReLU(), (x,), "m.pte", etrecord="m.pte")
    with pytest.raises(InputError, match="keyed by the method names"):
        export({"a": nn.ReLU(), "b": nn.Tanh()}, {"a": (x,), "b": (x,)}, "m.pte", etrecord="r")
