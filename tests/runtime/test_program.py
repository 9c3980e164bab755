"""`load()` and `Program`, on files from our own exporter."""

import os
import shutil

import numpy as np
import pytest
import torch

import runtime_shim
import vulkan_backend
from serialization import InputError, IntegrityError, MissingDataError, VkpteError
from serialization.inline_layout import write_inline
from serialization.model import Model


class Sandwich(torch.nn.Module):
    """GPU, then a CPU operator with a weight of its own, then GPU again."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 5)
        self.last = torch.nn.Linear(5, 3)
        self.register_buffer("edges", torch.linspace(-1, 1, 7))

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden + torch.bucketize(hidden, self.edges).lgamma().clamp(max=9))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sandwich")
    torch.manual_seed(0)
    model = Sandwich().eval().requires_grad_(False)
    report = vulkan_backend.export(
        model,
        (torch.randn(4, 8),),
        folder / "m.pte",
        dynamic_shapes={"x": {0: torch.export.Dim("rows", max=6)}},
        weights=folder / "weights.ptd",
        objects={"config": b'{"rows": 6}'},
    )
    assert report.partitions >= 2 and report.cpu_operators
    return model, folder


@pytest.fixture
def path(exported, tmp_path):
    return shutil.copytree(exported[1], tmp_path / "copy") / "m.pte"


@pytest.fixture
def check(exported):
    def agrees(program, rows=4):
        x = torch.linspace(-2, 2, rows * 8).reshape(rows, 8)
        np.testing.assert_allclose(program.run(x=x)[0], exported[0](x), atol=1e-5)

    return agrees


def test_sizes_cross_between_gpu_and_cpu(path, check):
    with runtime_shim.load(path) as program:
        assert str(program.methods["forward"].inputs[0]) == "float32[0..6, 8]"
        for rows in (6, 1, 3):
            check(program, rows)
        with pytest.raises(InputError, match=r"shape \[2, 7\]"):
            program.run(np.zeros((2, 7), np.float32))


def test_weights_are_read_at_prepack_and_not_before(path, check):
    with runtime_shim.load(path) as program:
        program.prepare()
        assert program.stats.weight_bytes_read == 0
        program.prepack()
        read = program.stats.weight_bytes_read
        assert read >= (8 * 5 + 5 * 3) * 4
        check(program, 6)
        assert program.stats.weight_bytes_read == read


def test_bytes_need_their_data_named(path, check):
    with pytest.raises(MissingDataError, match=r"weights\.ptd"):
        runtime_shim.load(path.read_bytes())
    weights = path.with_name("weights.ptd").read_bytes()
    with runtime_shim.load(path.read_bytes(), data=[weights]) as program:
        check(program)


def test_the_inline_layout_runs(path, check):
    with Model(path) as model, open(path.with_name("inline.pte"), "wb") as file:
        write_inline(file, model)
    path.with_name("weights.ptd").unlink()
    with runtime_shim.load(path.with_name("inline.pte")) as program:
        check(program)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let an open file be deleted")
def test_files_deleted_after_load_still_serve(path, check):
    with runtime_shim.load(path) as program:
        shutil.rmtree(path.parent)
        check(program)


def test_a_file_truncated_after_load_is_an_error(path, check):
    with runtime_shim.load(path) as program:
        os.truncate(path.with_name("weights.ptd"), 64)
        with pytest.raises(VkpteError, match=r"weights\.ptd"):
            check(program)


def test_objects_are_read_and_checked_only_when_asked_for(path):
    with runtime_shim.load(path) as program:
        assert dict(program.objects) == {"config": b'{"rows": 6}'}
    path.write_bytes(path.read_bytes().replace(b'{"rows": 6}', b'{"rows": 7}'))
    with runtime_shim.load(path) as program:
        assert "config" in program.objects
        with pytest.raises(IntegrityError, match="'config'"):
            program.objects["config"]


class Tally(torch.nn.Module):
    def __init__(self, counts, on_cpu):
        super().__init__()
        self.register_buffer("counts", counts)
        self.on_cpu = on_cpu

    def forward(self, x):
        # The GPU has no gcd, so that method must keep the buffer on the host.
        self.counts.copy_(torch.gcd(self.counts, x) if self.on_cpu else self.counts + x)
        return self.counts * 2


def test_gpu_and_cpu_methods_share_a_buffer(tmp_path):
    counts, x = torch.tensor([10, 20]), torch.tensor([2, 8])
    methods = {"add": Tally(counts, False), "gcd": Tally(counts, True)}
    report = vulkan_backend.export(methods, {"add": (x,), "gcd": (x,)}, tmp_path / "m.pte")
    assert {item.method for item in report.cpu_operators} == {"gcd"}
    with runtime_shim.load(report.path) as program:
        for _ in range(2):
            results = [program.run(x, method=name)[0].tolist() for name in ("add", "gcd", "add")]
            assert results == [[24, 56], [4, 8], [8, 24]]
            program.reset()


@pytest.mark.parametrize("options", [{"memory_budget": 0}, {"memory_budget": "1GB"}, {"data": 3}])
def test_wrong_options(path, options):
    with pytest.raises(InputError):
        runtime_shim.load(path, **options)
