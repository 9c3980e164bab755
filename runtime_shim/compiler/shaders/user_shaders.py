"""The file that `vkpte compile-shader` makes of a user's GLSL: its SPIR-V and what it takes."""

import base64
import hashlib
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from runtime_shim.compiler import shaders
from runtime_shim.compiler.shaders import Shader, build
from serialization.errors import FileError, FormatError, InputError
from serialization.io.records import JsonRecord


@dataclass
class _ShaderFile(JsonRecord):
    """Its version is that of `Parameters` and common.glsl's constants, which SPIR-V builds in."""

    NOUN = "output of `vkpte compile-shader`"
    OLDEST_VERSION = VERSION = 1

    shader: Shader
    spirv: str
    """In base64."""

    def validate(self) -> None:
        code = base64.b64decode(self.spirv, validate=True)
        if hashlib.sha256(code).hexdigest() != self.shader.spirv_sha256:
            raise ValueError("its code does not match its SHA256")


def compile_shader(source: Path) -> bytes:
    text = _read(source)
    numbers = [int(n) for n in re.findall(r"^(?:INPUT|OUTPUT)\((\d+), \w+\)", text, re.MULTILINE)]
    if '#include "operator.glsl"' not in text or not re.search(r"^OUTPUT\(", text, re.MULTILINE):
        raise InputError(f'{source} must #include "operator.glsl", and declare an OUTPUT')
    if numbers != list(range(len(numbers))):
        raise InputError(f"{source} numbers its operands {numbers}; count them from 0, in order")
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, source.name)
        whole.write_text(f"{text}\nSTATUS({len(numbers)})\n", "utf-8")
        spirv = build.compile_glsl(whole, source.parent)
        shader = build.describe(whole, spirv, source.parent)
    return _ShaderFile(shader, base64.b64encode(spirv).decode()).to_bytes()


def add_shader(path: Path) -> str:
    """Make a compiled shader known, and return the name by which to launch it."""
    file = _ShaderFile.from_bytes(_read(path).encode(), str(path))
    name = f"{path.stem}-{file.shader.spirv_sha256[:8]}"
    shaders.add(name, file.shader, base64.b64decode(file.spirv))
    return name


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise FileError(f"{path}: cannot read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not text in UTF-8") from None
