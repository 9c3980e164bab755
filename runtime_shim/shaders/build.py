"""Compile the shaders: `python -m runtime_shim.shaders.build`. With `--check`, fail if stale."""

import argparse
import dataclasses
import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from runtime_shim.shaders import Shader
from serialization.io.atomic import atomic_write

FOLDER = Path(__file__).parent


def _expanded(path: Path) -> str:
    return re.sub(
        r'^#include "(.+)"$',
        lambda match: _expanded(path.with_name(match[1])),
        path.read_text(),
        flags=re.MULTILINE,
    )


def _describe(source: Path, spirv: bytes) -> Shader:
    text = _expanded(source)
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


def _compile(source: Path) -> bytes:
    compiler = shutil.which("glslc") or sys.exit("glslc 2024 or later is needed (package shaderc)")
    optimiser = shutil.which("spirv-opt") or sys.exit("spirv-opt is needed (package spirv-tools)")
    shader = _describe(source, b"")
    numbers = shader.cases | {"OPERANDS": len(shader.operands)}
    defines = [f"-D{name}={number}" for name, number in numbers.items()]
    code = b""
    for command in (
        [compiler, "-O", "-Werror", "--target-env=vulkan1.1", *defines, str(source)],
        # pruning.py relies on ids that are numbered in order of appearance.
        [optimiser, "--target-env=vulkan1.1", "--compact-ids", "-"],
    ):
        done = subprocess.run(
            [*command, "-o", "-"], input=code, stdout=subprocess.PIPE, check=False
        )
        code = done.stdout if done.returncode == 0 else sys.exit(f"{source.name} does not compile")
    return code


def update(folder: Path = FOLDER, *, write: bool = True) -> list[str]:
    """The shaders whose SPIR-V or manifest entry is stale. With `write`, they are rebuilt."""
    manifest_path = folder / "spirv" / "manifest.json"
    old = json.loads(manifest_path.read_text()) if manifest_path.exists() else {}
    new = {}
    for source in sorted(folder.glob("*.comp")):
        target = folder / "spirv" / f"{source.stem}.spv"
        spirv = target.read_bytes() if target.exists() else b""
        if write and dataclasses.asdict(_describe(source, spirv)) != old.get(source.stem):
            spirv = _compile(source)
            with atomic_write(target) as file:
                file.write(spirv)
        new[source.stem] = dataclasses.asdict(_describe(source, spirv))
    if write:
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in new.items()]
        with atomic_write(manifest_path) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    stale = ", ".join(update(write=not check))
    if check and stale:
        sys.exit(f"stale SPIR-V: {stale}; run python -m runtime_shim.shaders.build")
    print(f"built {stale}" if stale else "the SPIR-V is up to date")


if __name__ == "__main__":
    main()
