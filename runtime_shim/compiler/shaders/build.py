"""Compiles the shaders when run with `python -m`. With `--check`, fails if any is stale."""

import argparse
import dataclasses
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from runtime_shim.compiler.shaders import Shader
from serialization.errors import InputError, UnsupportedError, VkpteError
from serialization.io.atomic import atomic_write

FOLDER = Path(__file__).parent


def _expanded(path: Path, headers: Path) -> str:
    """A header is looked for in that folder, and then among ours."""

    def included(match: re.Match[str]) -> str:
        own = headers / match[1]
        return _expanded(own if own.exists() else FOLDER / match[1], headers)

    return re.sub(r'^#include "(.+)"$', included, path.read_text("utf-8-sig"), flags=re.MULTILINE)


def describe(source: Path, spirv: bytes, headers: Path | None = None) -> Shader:
    try:
        text = _expanded(source, headers or source.parent)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{source.name}: cannot read its headers: {error}") from None
    declared = re.findall(r"^(INPUT|OUTPUT)\(\d+, (\w+)\)", text, re.MULTILINE)
    arguments = text.replace("\\\n", "").partition("#define ARGUMENTS")[2].partition("\n")[0]
    constants = re.findall(r"constant_id = (\d+)\) const \w+ (\w+)", text)
    cases = sorted(set(re.findall(r"\bcase ([A-Z]\w+):", text)))
    return Shader(
        operands=[name for _, name in declared],
        outputs=[name for kind, name in declared if kind == "OUTPUT"],
        arguments={name: kind[0] for kind, name in re.findall(r"(int|float) (\w+);", arguments)},
        constants={name: int(number) for number, name in constants},
        cases={name: number for number, name in enumerate(cases)},
        links=max(map(int, re.findall(r"^#define CHAIN_LINKS (\d+)", text, re.M)), default=0),
        subgroups="GL_KHR_shader_subgroup" in text,
        source_sha256=hashlib.sha256(text.encode()).hexdigest(),
        spirv_sha256=hashlib.sha256(spirv).hexdigest(),
    )


def compile_glsl(source: Path, headers: Path | None = None) -> bytes:
    compiler, optimiser = shutil.which("glslc"), shutil.which("spirv-opt")
    if not (compiler and optimiser):
        raise UnsupportedError(
            "compiling a shader needs glslc and spirv-opt; install the Vulkan SDK, or the packages "
            "glslc (or shaderc) and spirv-tools"
        )
    shader = describe(source, b"", headers)
    numbers = shader.cases | {"OPERANDS": len(shader.operands)}
    defines = [f"-D{name}={number}" for name, number in numbers.items()]
    defines += [f"-I{folder}" for folder in (headers, FOLDER) if folder]
    code = b""
    for command in (
        [compiler, "-O", "-Werror", "--target-env=vulkan1.1", *defines, str(source)],
        # pruning.py relies on ids that are numbered in order of appearance.
        [optimiser, "--target-env=vulkan1.1", "--compact-ids", "-"],
    ):
        done = subprocess.run([*command, "-o", "-"], input=code, capture_output=True, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace").replace(str(source), source.name)
            raise InputError(f"{source.name} does not compile: {' '.join(said.splitlines()[:3])}")
        code = done.stdout
    return code


def update(folder: Path = FOLDER, *, write: bool = True) -> list[str]:
    """The shaders whose SPIR-V or manifest entry is stale. With `write`, they are rebuilt."""
    manifest_path = folder / "spirv" / "manifest.json"
    old = json.loads(manifest_path.read_text()) if manifest_path.exists() else {}
    new = {}
    for source in sorted(folder.glob("*.comp")):
        target = folder / "spirv" / f"{source.stem}.spv"
        spirv = target.read_bytes() if target.exists() else b""
        if write and dataclasses.asdict(describe(source, spirv)) != old.get(source.stem):
            spirv = compile_glsl(source)
            with atomic_write(target) as file:
                file.write(spirv)
        new[source.stem] = dataclasses.asdict(describe(source, spirv))
    if write:
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in new.items()]
        with atomic_write(manifest_path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    try:
        stale = ", ".join(update(write=not check))
    except VkpteError as error:
        sys.exit(str(error))
    if check and stale:
        sys.exit(f"stale SPIR-V: {stale}; run python -m runtime_shim.compiler.shaders.build")
    print(f"built {stale}" if stale else "the SPIR-V is up to date")


if __name__ == "__main__":
    main()
