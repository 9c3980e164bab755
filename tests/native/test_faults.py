"""Whatever fails or is damaged, the C player gives an error or the right answer, and no leak."""

import os
import struct
from pathlib import Path

import msgspec
import pytest
import torch
from torch import nn

from runtime_shim.ahead_of_time import compile_model
from runtime_shim.native import FOLDER
from serialization.plan import compiled
from tests.language import tiny
from tests.native.building import QUIET_SANITIZERS, SANITIZERS, call
from vkpte.causal import export_causal
from vulkan_backend import export

HERE = Path(__file__).parent
FLAGS = [*SANITIZERS.split(), "-g", "-O1", f"-I{FOLDER}/include", f"-I{FOLDER}/src"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=512)
    export_causal(model, None, folder / "m.pte", forward=False)
    compile_model(folder / "m.pte", folder / "m.plan", profiles=[])
    return folder


@pytest.fixture(scope="module")
def hardship(files):
    wraps = "-Wl," + ",".join(f"--wrap={name}" for name in ("malloc", "calloc", "free", "dlsym"))
    sources = HERE / "hardship.c", *FOLDER.glob("src/*.c")
    call("cc", *FLAGS, "-O0", *sources, wraps, "-ldl", "-o", files / "hardship")

    def run(kind, number):
        """How many rounds gave an error, and how many the right answer."""
        paths = (files / name for name in ("hardship", "m.pte", "m.plan", "cache"))
        return tuple(map(int, call(*paths, kind, str(number), **QUIET_SANITIZERS).split()))

    return run


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_failing_each_allocation_read_and_vulkan_call(hardship, step):
    errors, answers = hardship("faults", step)
    print(errors, answers)
    # Only the pipeline cache and the last wait may fail unnoticed.
    assert errors > 400 // step
    assert answers < 12


@pytest.mark.parametrize("rounds", [40, pytest.param(5000, marks=pytest.mark.slow)])
def test_damaged_plans_and_models(hardship, rounds):
    errors, answers = hardship("damage", rounds)
    print(errors, answers)
    assert errors + answers == rounds
    assert min(errors, answers) > rounds // 10


def write_seeds(plan, folder):
    """The file's index, with the plan that fuzz_plan.c will parse, and with a pipeline."""
    content = plan.read_bytes()
    start = 48 + struct.unpack_from("<I", content, 12)[0]
    index = msgspec.msgpack.decode(content[48:start], type=compiled.StoredIndex)

    def section(number):
        return content[start + index.sections[number].offset :][: index.sections[number].size]

    first = section(index.targets[0].plans[0][0].section)
    pipeline = msgspec.msgpack.decode(first, type=compiled.StoredPlan).dispatches[0].pipeline
    for name, part in ("plan", first), ("pipeline", section(pipeline)):
        seed = struct.pack("<H", start - 48) + content[48:start] + part
        (folder / f"{plan.stem}-{name}").write_bytes(seed)


class Mixed(nn.Module):
    """It has a loop, a convolution's panels, and a float that depends on a size."""

    def __init__(self):
        super().__init__()
        self.conv, self.cell = nn.Conv1d(4, 4, 3, padding=1), nn.GRU(4, 4)

    def forward(self, x):
        return self.cell(self.conv(x.T[None])[0].T[:, None])[0] / x.shape[0]


@pytest.mark.slow
def test_fuzzing_the_parser(files, tmp_path):
    """Needs clang and its runtime. VKPTE_FUZZ_SECONDS sets the time."""
    (corpus := tmp_path / "corpus").mkdir()
    length = {0: torch.export.Dim("n", min=2, max=9)}
    export(Mixed(), (torch.randn(5, 4),), tmp_path / "mixed.pte", dynamic_shapes=(length,))
    compile_model(tmp_path / "mixed.pte", tmp_path / "mixed.plan", profiles=[])
    for plan in files / "m.plan", tmp_path / "mixed.plan":
        write_seeds(plan, corpus)
    sources = HERE / "fuzz_plan.c", *(FOLDER / f"src/{n}.c" for n in ("plan", "base", "elements"))
    call("clang", *FLAGS, "-fsanitize=fuzzer", *sources, "-o", tmp_path / "fuzz")
    seconds, findings = os.environ.get("VKPTE_FUZZ_SECONDS", 20), f"{tmp_path}/finding-"
    call(tmp_path / "fuzz", corpus, f"-max_total_time={seconds}", f"-artifact_prefix={findings}")
    assert len(list(corpus.iterdir())) > 50
