"""VulkanPartitioner under ExecuTorch's own entry points, and ExecuTorch's readers on our files."""

import copy
import hashlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from executorch import exir
from executorch.exir.backend.backend_api import to_backend
from torch import nn
from torch.export import Dim

import runtime_shim
from serialization.errors import ExportError, InputError, IntegrityError, UnsupportedError
from serialization.io.byte_range import ByteRange
from serialization.pte.ptd import read_ptd
from tests.comparing import assert_within
from tests.export.checks import Model, assert_runs_like, graphs, open_pte, weight, weight_blobs
from vulkan_backend import VulkanPartitioner, export

rn = torch.randn
NAMED_BUFFERS = exir.ExecutorchBackendConfig(emit_mutable_buffer_names=True)


def lower(program, precision="fp32", **options):
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    partitioners = [VulkanPartitioner(precision)]
    return exir.to_edge_transform_and_lower(
        program, partitioner=partitioners, compile_config=config, **options
    )


def mlp():
    return nn.Sequential(nn.Linear(7, 5), nn.SiLU(), nn.Linear(5, 3)).eval()


def names(content):
    return [[call.name for call in graph.chain] for graph in graphs(content)]


def test_to_edge_transform_and_lower_keeps_linear_and_attention_whole():
    model = Model(lambda m, x: F.scaled_dot_product_attention(m.f(x), x, x) + 1, f=nn.Linear(4, 4))
    inputs = (rn(1, 2, 3, 4),)
    program = torch.export.export(model, inputs)
    edge = exir.to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()])
    content = edge.to_executorch().buffer
    whole = [
        "aten.linear.default",
        "vkpte.aten.scaled_dot_product_attention.default",
        "aten.add.Tensor",
    ]
    assert names(content) == [whole]
    assert_runs_like(model, content, [inputs])


@pytest.mark.parametrize("direct", [False, True])
def test_to_backend_rebuilds_linear_from_its_pieces(direct):
    model, inputs = mlp(), (rn(2, 7),)
    edge = exir.to_edge(torch.export.export(model, inputs))
    if direct:
        edge = exir.EdgeProgramManager(
            to_backend(edge.exported_program(), VulkanPartitioner()),
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
    else:
        edge = edge.to_backend(VulkanPartitioner())
    content = edge.to_executorch().buffer
    assert names(content)[0].count("aten.linear.default") == 2
    assert_runs_like(model, content, [inputs])


_BOTH_BACKENDS = """
import sys
for name in sys.argv[2:]:
    __import__(name)
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner as Stock
from executorch.exir.backend.backend_api import to_backend
from vulkan_backend import VulkanPartitioner as Ours

def program():
    return torch.export.export(torch.nn.Linear(8, 8), (torch.ones(2, 8),))

partitioners = {"ours": [Ours()], "stock": [Stock()]}
edge = exir.to_edge_transform_and_lower({name: program() for name in partitioners},
                                        partitioner=partitioners)
programs = {name: edge.exported_program(name) for name in partitioners}
programs["direct"] = to_backend(exir.to_edge(program()).exported_program(), Ours())
config = exir.EdgeCompileConfig(_check_ir_validity=False)
exir.EdgeProgramManager(programs, compile_config=config).to_executorch().save(sys.argv[1])
"""
_STOCK = "executorch.backends.vulkan.vulkan_preprocess"


@pytest.mark.parametrize(
    "order",
    [(_STOCK, "vulkan_backend"), pytest.param(("vulkan_backend", _STOCK), marks=pytest.mark.slow)],
)
def test_each_backend_compiles_its_own_partitions_in_either_import_order(order, tmp_path):
    path = tmp_path / "both.pte"
    subprocess.run([sys.executable, "-c", _BOTH_BACKENDS, path, *order], check=True)
    for name, method in open_pte(path).methods.items():
        assert [delegate.backend for delegate in method.delegates] == ["VulkanBackend"]
        # Only stock plans memory objects.
        planned = any(getattr(v, "mem_obj_id", -1) >= 0 for v in graphs(path, name)[0].values)
        assert planned == (name == "stock")


def test_executorch_reads_our_program_and_graph(tmp_path):
    from executorch.backends.vulkan.serialization import vulkan_graph_serialize as stock
    from executorch.exir._serialize._program import deserialize_pte_binary

    model, path = mlp(), tmp_path / "model.pte"
    export(model, (rn(2, 7),), path)
    file = deserialize_pte_binary(path.read_bytes())
    (delegate,) = file.program.execution_plan[0].delegates
    assert delegate.id == "VulkanBackend"
    blob = file.program.backend_delegate_data[delegate.processed.index].data
    graph = stock.flatbuffer_to_vk_graph(stock.extract_vk_flatbuffer(blob))
    assert [call.name for call in graph.chain] == names(path)[0]
    stored = {
        k: file.named_data.buffers[e.buffer_index] for k, e in file.named_data.pte_data.items()
    }
    assert [stored[constant.named_key] for constant in graph.constants] == [
        parameter.detach().numpy().tobytes() for parameter in model.parameters()
    ]


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_blobs_are_named_by_digest_and_aligned_whatever_the_segment_alignment(width):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(width)))
    # The method's name moves the end of the flatbuffer, where the segments start.
    programs = {"f" * 4 * width: torch.export.export(model, (rn(2, 3),))}
    config = exir.ExecutorchBackendConfig(segment_alignment=1)
    blobs = weight_blobs(lower(programs).to_executorch(config).buffer)
    assert len(blobs) == 2 * width
    for key, blob in blobs.items():
        assert (key, blob.offset % 16) == (hashlib.sha256(blob.read()).hexdigest(), 0)


def test_a_weight_changed_before_writing_is_an_error(tmp_path):
    model = mlp()
    emitted = lower(torch.export.export(model, (rn(2, 7),))).to_executorch()
    model[2].weight.data[0, 0] += 1
    with pytest.raises(IntegrityError, match=r"'2\.weight' changed"):
        _ = emitted.buffer


def test_delegate_constant_tag_sends_weights_to_a_ptd(tmp_path):
    model, inputs = mlp(), (rn(2, 7),)
    program = torch.export.export(Model(lambda m, x: m.net(x), net=model), inputs)
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name.endswith("weight"):
            node.meta["custom"] = {"delegate_constant_tag": "base"}
    emitted = lower(program).to_executorch()
    (bare := tmp_path / "bare").mkdir()
    emitted.save(str(bare / "model.pte"))
    emitted.write_tensor_data_to_file(str(bare))
    export(program, None, tmp_path / "model.pte")
    for folder in (bare, tmp_path):
        assert len(weight_blobs(folder / "model.pte")) == 2
        assert len(read_ptd(ByteRange.open(folder / "base.ptd")).named_data) == 2
        assert_runs_like(model, folder / "model.pte", [inputs])


def test_a_tag_is_no_path(tmp_path):
    program = torch.export.export(mlp(), (rn(2, 7),))
    next(iter(program.graph.nodes)).meta["custom"] = {"delegate_constant_tag": "../base"}
    with pytest.raises(InputError, match="not a plain file name"):
        export(program, None, tmp_path / "model.pte")


def test_a_weight_and_a_size_cross_partitions():
    def body(m, x):
        y = torch.lgamma(F.linear(x, m.w).abs() + 1).reshape(x.shape[0] * 2, 2)
        return torch.cat([F.linear(y.reshape(-1, 4), m.w), m.w]), m.w

    model = Model(body, w=weight(4, 4))
    shapes = (({0: Dim("n", max=9)},),)
    content = lower(torch.export.export(model, (rn(3, 4),), dynamic_shapes=shapes))
    content = content.to_executorch().buffer
    assert len(graphs(content)) == 2
    assert_runs_like(model, content, [(rn(n, 4),) for n in (3, 9, 2)])


@pytest.mark.parametrize("returned", [False, True])
def test_state_keeps_its_initial_value_on_either_side(returned):
    model = Model(lambda m, x: m.total.add_(x) if returned else m.total.add_(x) * 2, total=rn(3))
    content = lower(torch.export.export(model, (rn(3),))).to_executorch().buffer
    assert ("vkpte.state.default" in names(content)[0]) != returned
    assert_runs_like(model, content, [(rn(3),) for _ in range(3)])


def test_a_method_that_only_reads_a_buffer_sees_the_other_method_write_it():
    total, x = rn(3), rn(3)
    add = Model(lambda m, x: m.total.add_(x) * 2, total=total)
    read = Model(lambda m, x: m.total * x, total=total)
    programs = {"add": torch.export.export(add, (x,)), "read": torch.export.export(read, (x,))}
    with runtime_shim.load(lower(programs).to_executorch().buffer) as program:
        program.run(x, method="add")
        assert_within(program.run(x, method="read"), (total + x) * x)


WRITERS = {
    "sets": lambda m, x: m.memory.copy_(x.sin()).sum(),
    "returns": lambda m, x: m.memory.add_(x),
    "has no delegate": lambda m, x: (m.memory.copy_(x), x)[1],
}


def sharing(write, read, name="memory"):
    memory, x = rn(3), rn(3)
    methods = {"read": Model(read, **{name: memory}), "write": Model(write, memory=memory)}
    return methods, {name: torch.export.export(model, (x,)) for name, model in methods.items()}


def assert_shared(methods, content):
    eager = copy.deepcopy(methods)
    with runtime_shim.load(content) as program:
        for name in ("read", "write", "read", "write", "read"):
            assert_within(program.run(x := rn(3), method=name), eager[name](x))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_method_that_only_reads_a_buffer_sees_a_host_write_it(writer):
    # The reader has two partitions, and its own name for the buffer.
    methods, programs = sharing(
        WRITERS[writer], lambda m, x: (m.seen * x).lgamma() + m.seen, "seen"
    )
    edge = lower(programs)
    assert_shared(methods, edge.to_executorch(NAMED_BUFFERS).buffer)
    with pytest.raises(UnsupportedError, match="emit_mutable_buffer_names"):
        runtime_shim.load(lower(programs).to_executorch().buffer)


def test_after_to_edge_a_buffer_is_shared_by_its_name():
    methods, programs = sharing(WRITERS["sets"], lambda m, x: m.memory * x)
    edge = exir.to_edge(programs).to_backend(VulkanPartitioner())
    assert_shared(methods, edge.to_executorch(NAMED_BUFFERS).buffer)


def test_a_shared_buffer_that_would_be_stale_is_refused():
    with pytest.raises(ExportError, match="reads it on the CPU"):
        lower(sharing(WRITERS["sets"], lambda m, x: m.memory.lgamma() + x)[1])
    programs = sharing(WRITERS["sets"], lambda m, x: m.memory * x)[1]
    with pytest.raises(ExportError, match="its own copy"):
        exir.to_edge_transform_and_lower(programs, partitioner=[VulkanPartitioner(target="stock")])


def test_the_models_own_checks_run():
    def body(m, x, n):
        torch._check_tensor_all(x < 3)
        torch._check((k := n.item()) > 0)
        return F.one_hot(x, 4) * k

    good = torch.tensor([0, 2]), torch.tensor(2)
    traced = torch.export.export(Model(body), good)
    content = exir.to_edge_transform_and_lower(traced, partitioner=[VulkanPartitioner()])
    with runtime_shim.load(content.to_executorch().buffer) as program:
        assert_within(program.run(*good), body(None, *good))
        for bad in ([0, 3], 2), ([0, -1], 2), ([0, 2], -2):
            with pytest.raises(InputError, match="the model's check"):
                program.run(*bad)


def test_a_check_that_would_be_alone_in_its_partition_runs():
    def body(m, x):
        y = x.lgamma()
        torch._assert_async((y < 1).all(), "too large")
        return y

    content = lower(torch.export.export(Model(body), (torch.ones(2),))).to_executorch().buffer
    with runtime_shim.load(content) as program:
        assert_within(program.run([1.0, 2]), torch.zeros(2))
        with pytest.raises(InputError, match="too large"):
            program.run([1.0, 9])


def test_a_buffer_passes_between_the_device_and_the_host():
    """A method that returns the buffer must hold it on the host."""
    total = torch.tensor([1, 2, 3])
    methods = {
        "device": Model(lambda m, x: m.total.add_(x) * 2, total=total),
        "host": Model(lambda m, x: m.total.mul_(x), total=total),
    }
    x, eager = torch.tensor([2, 5, 7]), copy.deepcopy(methods)
    programs = {name: torch.export.export(model, (x,)) for name, model in methods.items()}
    content = lower(programs).to_executorch(NAMED_BUFFERS).buffer
    with runtime_shim.load(content) as program:
        for name in ("device", "host", "device", "host", "host", "device"):
            assert_within(program.run(x, method=name), eager[name](x))
        assert program.stats.state_bytes > 0


def test_fused_calls_keep_every_debug_handle():
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU()).eval()
    edge = lower(torch.export.export(model, (rn(1, 2, 4, 4),)), generate_etrecord=True)
    delegate = edge.exported_program().graph_module.lowered_module_0
    assert delegate.meta["debug_handle_map"] == {0: (1, 2), 1: (3,)}


def test_unknown_precision():
    with pytest.raises(InputError, match="'fp8'"):
        VulkanPartitioner(precision="fp8")
