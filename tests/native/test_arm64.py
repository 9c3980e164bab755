"""The C player built for arm64, under qemu, on Debian's arm64 lavapipe.

It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user. The driver is
downloaded, unless VKPTE_MESA_DRIVERS names a folder that holds it from an earlier run.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import vulkan_backend
from benchmarks.mesa_drivers import unpacked
from runtime_shim.ahead_of_time import compile_model
from runtime_shim.native import FOLDER
from tests.native.building import Command, build, call

pytestmark = pytest.mark.slow
COMPILER = "aarch64-linux-gnu-gcc"
QEMU = "qemu-aarch64", "-cpu", "cortex-a72"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    return build(tmp_path_factory.mktemp("arm64"), *system, f"-DCMAKE_C_COMPILER={COMPILER}")


def test_both_kinds_of_sha256(built, tmp_path):
    # The library's own object file, so that the flags under test are those of its build.
    (sha256,) = built.rglob("sha256.c.o")
    source, program = Path(__file__).with_name("digests.c"), tmp_path / "digests"
    includes = f"-I{FOLDER}/src", f"-I{FOLDER}/include"
    call(COMPILER, "-static", *includes, source, sha256, "-o", program)
    expected = [hashlib.sha256(bytes(range(size))).hexdigest() for size in range(257)]
    assert call(*QEMU, program).split() == 2 * expected


def test_a_model_gives_eagers_answer(built, tmp_path):
    root = unpacked(Path(os.environ.get("VKPTE_MESA_DRIVERS") or tmp_path), "arm64")
    libraries = root / "usr/lib/aarch64-linux-gnu"
    play = Command(
        built / "vkpte-run",
        tmp_path,
        [*QEMU, "-L", root, "-E", f"LD_LIBRARY_PATH={libraries}"],
        VK_DRIVER_FILES=str(root / "usr/share/vulkan/icd.d/lvp_icd.json"),
        VK_LOADER_LAYERS_DISABLE="~all~",
        MESA_SHADER_CACHE_DISABLE="true",
    )
    layers = torch.nn.Embedding(50, 64), torch.nn.Linear(64, 13), torch.nn.Softmax(-1)
    module, ids = torch.nn.Sequential(*layers).requires_grad_(False), torch.tensor([3, 49, 7])
    model, plan = tmp_path / "m.pte", tmp_path / "m.plan"
    shapes = ({0: torch.export.Dim("n", min=1, max=4)},)
    vulkan_backend.export(module, (ids[:2],), model, dynamic_shapes=shapes)
    compile_model(model, plan, profiles=[])
    np.testing.assert_allclose(play(model, plan, [ids])[0], module(ids), rtol=1e-4)

    content = bytearray(model.read_bytes())
    content[content.index(layers[0].weight.numpy().tobytes())] ^= 1
    model.write_bytes(content)
    assert "damaged" in play.error(model, plan, [ids])
