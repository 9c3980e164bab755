"""`vkpte compile --embed`, and its files on the ExecuTorch wheel's runtime with our backend."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import executorch
import numpy as np
import pytest
import tokenizers
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import vulkan_backend
from runtime_shim.ahead_of_time import compile_model
from runtime_shim.native import FOLDER
from serialization import InputError, UnsupportedError
from serialization.inline_layout import write_inline
from serialization.model import Model
from serialization.named_data import PLAN_SUFFIX
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from tests.comparing import assert_within
from tests.compatibility.samples import RELEASES, load_calls
from tests.harness import Function, load
from tests.language import tiny
from tests.native import executorch_process as wheel
from tests.native.building import assert_same_bytes, call
from vkpte.causal.exporter import export_causal

ROWS = ({0: torch.export.Dim("rows", min=3, max=9)},)


class Runtime:
    """Calls the functions of `wheel` in a process of their own."""

    def __init__(self, pool, log):
        self.pool, self.log = pool, log

    def __call__(self, function, *arguments):
        return self.pool.submit(function, *arguments).result(timeout=600)

    def error(self, function, *arguments):
        """What a call that must fail logs."""
        start = self.log.stat().st_size
        with pytest.raises(RuntimeError):
            self(function, *arguments)
        return self.log.read_bytes()[start:].decode()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("executorch")
    settings = f"-DVKPTE_EXECUTORCH={executorch.__path__[0]}", "-DCMAKE_CXX_FLAGS=-Werror"
    call("cmake", "-S", FOLDER, "-B", folder, "-DCMAKE_BUILD_TYPE=Debug", *settings)
    call("cmake", "--build", folder, "--target", "vkpte_executorch")
    (log := folder / "log").touch()
    arguments = str(folder / "executorch/libvkpte_executorch.so"), log
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), wheel.start, arguments
    ) as pool:
        yield Runtime(pool, log)


def embedded(model, name="app.pte"):
    return compile_model(model, model.with_name(name), profiles=[], embed=True).path


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def from_python(path, *inputs):
    with load(path, "profile=baseline") as program:
        return list(map(np.asarray, program.run(*inputs)))


def plan_of(path):
    with Model(path) as model:
        (plan,) = (blob for key, blob in model.data.items() if key.endswith(PLAN_SUFFIX))
        return plan


def flip(source, offset, path):
    content = bytearray(source.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    return path


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    """A model of 3 to 9 rows, and the same with its plans."""
    path = tmp_path_factory.mktemp("linear") / "m.pte"
    vulkan_backend.export(nn.Linear(8, 5), (torch.randn(4, 8),), path, dynamic_shapes=ROWS)
    return path, embedded(path)


def test_sizes_grow_and_shrink_within_their_range(linear, runtime):
    program = runtime(wheel.load, linear[1])
    for rows in 4, 9, 3:
        x = floats(rows, 8)
        assert_same_bytes(runtime(wheel.run, program, [x]), from_python(linear[0], x))
    log = runtime.error(wheel.run, program, [floats(2, 8)])
    assert "must be float32[3..9, 8], not float32[2, 8]" in log
    assert "resize" in runtime.error(wheel.run, program, [floats(10, 8)])
    assert_same_bytes(runtime(wheel.run, program, [x]), from_python(linear[0], x))


def test_a_cpu_operator_between_two_delegates(runtime, tmp_path):
    def function(x, first, second):
        return torch.pdist(x @ first).reshape(2, 3) @ second

    model, x = Function(function, [torch.randn(8, 5), torch.randn(3, 7)]), floats(4, 8)
    report = vulkan_backend.export(model, (torch.from_numpy(x),), tmp_path / "m.pte")
    assert report.partitions == 2 and report.cpu_operators
    app = embedded(tmp_path / "m.pte")
    for (found,) in runtime(wheel.run, runtime(wheel.load, app), [x]), from_python(app, x):
        np.testing.assert_allclose(found, model(torch.from_numpy(x)), rtol=1e-4, atol=1e-4)


def test_a_delegate_takes_sizes_that_the_cpu_computed(runtime, tmp_path):
    def function(x, weight):
        return torch.cdist(x * 2, x[:2], p=1.5) @ weight

    model, path = Function(function, [torch.randn(2, 7)]), tmp_path / "m.pte"
    report = vulkan_backend.export(model, (torch.randn(4, 8),), path, dynamic_shapes=(ROWS,))
    assert report.partitions == 2
    program = runtime(wheel.load, embedded(path))
    for x in floats(9, 8), floats(3, 8):
        (found,) = runtime(wheel.run, program, [x])
        np.testing.assert_allclose(found, model(torch.from_numpy(x)), rtol=1e-4, atol=1e-4)
    assert "float32[3..9, 8]" in runtime.error(wheel.run, program, [floats(2, 8)])

    model = Function(lambda x, other: torch.cdist(x, other, p=1.5) * 2, [torch.randn(2, 8)])
    vulkan_backend.export(model, (torch.randn(4, 8),), path, dynamic_shapes=(ROWS,))
    with pytest.raises(UnsupportedError, match=r"shape\[0\] >= 3, and no delegate"):
        embedded(path)


def test_a_file_from_the_partitioner(runtime, tmp_path):
    model = nn.Linear(8, 5).requires_grad_(False)
    exported = torch.export.export(model, (torch.randn(4, 8),), dynamic_shapes=ROWS)
    edge = to_edge_transform_and_lower(exported, partitioner=[vulkan_backend.VulkanPartitioner()])
    edge.to_executorch().save(str(path := tmp_path / "m.pte"))
    program = runtime(wheel.load, app := embedded(path))
    for x in floats(9, 8), floats(3, 8):
        assert_same_bytes(found := runtime(wheel.run, program, [x]), from_python(app, x))
        np.testing.assert_allclose(found[0], model(torch.from_numpy(x)), atol=1e-5)


def test_inline_constants_become_named_data(linear, runtime, tmp_path):
    with Model(linear[0]) as model, (path := tmp_path / "m.pte").open("wb") as file:
        write_inline(file, model)
    x, app = floats(4, 8), embedded(embedded(path, "first.pte"))
    assert_same_bytes(runtime(wheel.run, runtime(wheel.load, app), [x]), from_python(app, x))


def test_the_commands(linear, runtime, vkpte, tmp_path):
    app, split, x = tmp_path / "app.pte", tmp_path / "split.pte", floats(4, 8)
    report = vkpte("compile", linear[0], "--embed", "--profile", "baseline", "-o", app, "--json")
    assert report.json["methods"] == ["forward"] and app.read_bytes() == linear[1].read_bytes()
    checked = vkpte("verify", app, "--json").json
    assert (checked["sealed"], checked["verified"], checked["unverified_keys"]) == (True, 3, [])
    assert "VkpteBackend" in json.dumps(vkpte("inspect", app, "--json").json)
    assert vkpte("weights", "split", app, "-o", split).status == 0
    assert plan_of(split).origin == str(split)
    assert vkpte("weights", "embed", split, "-o", app).status == 0
    for program in runtime(wheel.load, split, split.with_suffix(".ptd")), runtime(wheel.load, app):
        assert_same_bytes(runtime(wheel.run, program, [x]), from_python(linear[0], x))


def test_methods_with_equal_delegates(runtime, tmp_path):
    methods, x = dict.fromkeys("ab", nn.ReLU()), floats(4, 8)
    inputs, path = dict.fromkeys(methods, (torch.from_numpy(x),)), tmp_path / "m.pte"
    vulkan_backend.export(methods, inputs, path, dynamic_shapes={"a": ROWS, "b": ROWS})
    program = runtime(wheel.load, embedded(path))
    for name in methods:
        assert_same_bytes(runtime(wheel.run, program, [x], name), [np.maximum(x, 0)])
    fewer = ({0: torch.export.Dim("rows", min=4, max=9)},)
    vulkan_backend.export(methods, inputs, path, dynamic_shapes={"a": ROWS, "b": fewer})
    with pytest.raises(UnsupportedError, match="repeats a delegate of method 'a'"):
        embedded(path)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(1.0, 5.0))
        self.register_buffer("total", torch.full((2,), 10.0))


class Add(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, index):
        return self.shared.total.add_(self.shared.table[index]) + 0


class Read(Add):
    def forward(self, scale):
        return self.shared.total * scale


@pytest.mark.parametrize("data", [None, "m.ptd"])
def test_methods_share_state_and_loads_do_not(data, runtime, tmp_path):
    shared, data = Total(), data and tmp_path / data
    index, ones = np.array([0, 3]), np.ones(2, np.float32)
    inputs = {"add": (torch.from_numpy(index),), "read": (torch.ones(2),)}
    methods = {"add": Add(shared), "read": Read(shared)}
    vulkan_backend.export(methods, inputs, tmp_path / "m.pte", weights=data)
    app = embedded(tmp_path / "m.pte")
    first, second = runtime(wheel.load, app, data), runtime(wheel.load, app, data)
    if data:
        assert "could not be read" in runtime.error(
            wheel.run, runtime(wheel.load, app), [index], "add"
        )

    def total(program):
        return runtime(wheel.run, program, [ones], "read")[0].tolist()

    for program in first, first, second:
        runtime(wheel.run, program, [index], "add")
    assert (total(first), total(second)) == ([12, 18], [11, 14])

    assert "vkpte: " in runtime.error(wheel.run, first, [np.array([0, 4])], "add")
    assert "load them again" in runtime.error(wheel.run, first, [ones], "read")
    runtime(wheel.unload, first)
    assert (total(runtime(wheel.load, app, data)), total(second)) == ([10, 10], [11, 14])


def test_another_dim_order_is_refused(runtime, tmp_path):
    image = torch.randn(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    exported = torch.export.export(nn.ReLU(), (image,))
    edge = to_edge_transform_and_lower(exported, partitioner=[vulkan_backend.VulkanPartitioner()])
    edge.to_executorch().save(str(path := tmp_path / "m.pte"))
    program = runtime(wheel.load, embedded(path))
    assert "contiguous dim order" in runtime.error(wheel.run_channels_last, program, image.numpy())


def test_the_llm_runner(runtime, tmp_path):
    model = tiny.model(num_hidden_layers=1)
    export_causal(model, None, tmp_path / "m.pte", max_context=32, llm_runner=True)
    # Random bytes are not valid text, so here each token is one letter.
    letters = [chr(0x4E00 + token) for token in range(tiny.VOCABULARY)]
    vocabulary = tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, [])
    tokenizers.Tokenizer(vocabulary).save(str(tokenizer := tmp_path / "tokenizer.json"))
    texts = [[5, 80, 31, 200, 7, 7, 140, 9, 66], [90, 3, 17]]
    prompts = ["".join(letters[at] for at in ids) for ids in texts]
    replies = runtime(wheel.generate, embedded(tmp_path / "m.pte"), tokenizer, prompts, 8)
    assert replies == [[letters[at] for at in tiny.greedy(model, ids, 8)] for ids in texts]


def test_only_the_backend_and_verify_read_the_plan(linear, runtime, vkpte, tmp_path):
    plan, x = plan_of(linear[1]), floats(3, 8)
    damaged = flip(linear[1], plan.offset, tmp_path / "damaged.pte")
    assert_same_bytes(from_python(damaged, x), from_python(linear[0], x))
    assert "vkpte: " in runtime.error(wheel.load, damaged)
    with Model(damaged) as model:
        model.check_constants()
        assert model.sealed and not model.foreign_backends()
    assert vkpte("verify", damaged).status == 1
    assert embedded(damaged).read_bytes() == linear[1].read_bytes()


def test_a_damaged_weight_or_a_lost_plan_is_an_error(linear, runtime, tmp_path):
    with Model(linear[1]) as model, (lost := tmp_path / "lost.pte").open("wb") as file:
        offset = model.data[next(iter(model.needed))].offset
        rewrite_pte(file, model.program, [Entry.of(key, model.data[key]) for key in model.needed])
    assert "has no plan" in runtime.error(wheel.load, lost)
    program = runtime(wheel.load, flip(linear[1], offset, tmp_path / "damaged.pte"))
    assert "does not match its SHA256" in runtime.error(wheel.run, program, [floats(3, 8)])


def test_outputs_that_are_refused(linear, tmp_path):
    model, before = linear[0], linear[0].read_bytes()
    (link := tmp_path / "link.plan").symlink_to(model)
    for path, options, message in (
        (model, {"embed": True}, "a file of the model"),
        (link, {}, "a file of the model"),
        (tmp_path / "a.pte", {}, "with --embed"),
        (tmp_path / "a.ptd", {}, "no .ptd file"),
        (tmp_path / "a.plan", {"embed": True}, "name it .pte"),
        (tmp_path / "a.pte", {"embed": True, "methods": ["forward"]}, "every method"),
    ):
        with pytest.raises(InputError, match=message):
            compile_model(model, path, profiles=[], **options)
    assert model.read_bytes() == before and [*tmp_path.iterdir()] == [link]


def test_each_released_file_with_embedded_plans_still_runs(runtime):
    paths = sorted(RELEASES.glob("*/embedded.pte"))
    assert paths
    for path in paths:
        handle, (stored,) = runtime(wheel.load, path), load_calls(path)
        assert_within(runtime(wheel.run, handle, stored.inputs), stored.outputs, 1e-5)
        runtime(wheel.unload, handle)
