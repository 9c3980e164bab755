"""The package as users get it: built, installed in a new environment, and run elsewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.compatibility.samples import RELEASES, load_calls

ROOT = Path(__file__).parents[2]
OPERATORS = ROOT / "examples" / "operators"
PACKAGES = ("serialization", "runtime_shim", "vulkan_backend", "vkpte")
# The checkout must not be found instead of what was installed.
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd, env=OUTSIDE):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """`build` makes it from the sdist, so that is tested too."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def install(folder, *requirements, options=("--only-binary", ":all:")):
    venv.create(folder / "env")
    scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    for requirement in requirements:
        pip = sys.executable, "-m", "pip", "--python", scripts / "python", "install", "--quiet"
        pinned = "--no-compile", "--constraint", ROOT / "constraints.txt"
        call(*pip, *pinned, *options, requirement, cwd=folder)
    return scripts


def assert_runs_a_model_without_torch(scripts, folder):
    bare = OUTSIDE | {"PATH": str(scripts)}  # No compiler, of C or of shaders.
    check = "import importlib.util as u; print(u.find_spec('torch'))"
    assert call(scripts / "python", "-c", check, cwd=folder, env=bare) == "None\n"
    path = RELEASES / "0.1.0" / "vision.pte"
    ((_, (pixels,), (expected,)),) = load_calls(path)
    np.save(folder / "in.npy", pixels)
    call(scripts / "vkpte", "run", path, "-i", "in.npy", "-o", "out.npy", cwd=folder, env=bare)
    np.testing.assert_allclose(np.load(folder / "out.npy"), expected, atol=1e-6)
    chat = path.with_stem("chat"), "--raw", "--prompt", "Why?", "--max-tokens", 8, "--json"
    reply = json.loads(call(scripts / "vkpte", "generate", *chat, cwd=folder, env=bare))
    assert len(reply["tokens"]) == 8
    path = RELEASES / "0.1.2" / "answering" / "embedding.pte"
    expected = json.loads(path.with_suffix(".json").read_text())
    printed = call(
        scripts / "vkpte", "run", path, *expected["flags"], "--json", cwd=folder, env=bare
    )
    np.testing.assert_allclose(json.loads(printed)["embedding"], expected["embedding"], atol=1e-4)
    call(scripts / "vkpte", "inspect", path, "--html", "page.html", cwd=folder, env=bare)


def assert_runs_a_users_operators(scripts, folder):
    compiling = "compile-shader", OPERATORS / "snake.comp", "-o", "snake.shader"
    call(scripts / "vkpte", *compiling, cwd=folder)
    assert "from PyTorch" in call(scripts / "python", OPERATORS / "run_model.py", cwd=folder)


def test_the_wheel_has_every_file_of_the_packages(source, wheel):
    files = (path for package in PACKAGES for path in (source / package).rglob("*"))
    wanted = {path.relative_to(source).as_posix() for path in files if path.is_file()}
    assert {f"{package}/py.typed" for package in PACKAGES} <= wanted
    assert "runtime_shim/compiler/shaders/spirv/gemm.spv" in wanted
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())


def test_the_base_install_from_the_wheel(wheel, tmp_path):
    assert_runs_a_model_without_torch(scripts := install(tmp_path, wheel), tmp_path)
    call(sys.executable, OPERATORS / "export_model.py", cwd=tmp_path, env=os.environ)
    assert_runs_a_users_operators(scripts, tmp_path)


@pytest.mark.slow
def test_the_base_install_from_a_git_url(tmp_path):
    assert_runs_a_model_without_torch(install(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path)


@pytest.mark.slow
def test_the_export_extra_runs_the_readme_example(wheel, tmp_path):
    # One of executorch's dependencies, in pure Python, has no wheel.
    scripts = install(tmp_path, "torch", f"{wheel}[export]", options=())
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code += "print(abs(y - model(x).detach().numpy()).max())"
    assert float(call(scripts / "python", "-c", code, cwd=tmp_path).splitlines()[-1]) < 1e-5
    call(scripts / "python", OPERATORS / "export_model.py", cwd=tmp_path)
    assert_runs_a_users_operators(scripts, tmp_path)


def test_development_uses_the_oldest_executorch_that_is_declared():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (oldest,) = re.findall(r"executorch>=([\d.]+)", " ".join(extras["export"]))
    assert f"executorch=={oldest}" in (ROOT / "constraints.txt").read_text().split()


APP = """
import os, sys
with open("starts", "a") as log:
    log.write("x")
if "cannot-fork" in sys.argv:
    del os.fork
from runtime_shim.generation import Generator
with Generator(sys.argv[1]) as generator:
    print(generator.generate("Hi", max_tokens=4, temperature=0).tokens)
"""


@pytest.mark.slow
def test_a_plain_pyinstaller_app_chats(wheel, tmp_path):
    scripts = install(tmp_path, wheel, "pyinstaller")
    (tmp_path / "app.py").write_text(APP)
    call(scripts / "pyinstaller", "app.py", cwd=tmp_path)
    model = ROOT / "tests/compatibility/releases/0.2.0/chat.pte"
    expected = call(scripts / "python", "app.py", model, cwd=tmp_path)
    for way in "forks", "cannot-fork":
        assert call(tmp_path / "dist/app/app", model, way, cwd=tmp_path) == expected
    assert (tmp_path / "starts").read_text() == "xxx"
