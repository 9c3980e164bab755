"""The file that `vkpte compile-shader` makes of a user's GLSL: its SPIR-V and what it takes."""

import base64
import dataclasses
import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from runtime_shim.compiler import shaders
from runtime_shim.compiler.shaders import Shader, build
from serialization.errors import FileError, FormatError, InputError, UnsupportedError
from serialization.io.json_records import from_json

_VERSION = 1
"""Of the layout of `Parameters` and the constants in common.glsl, which the SPIR-V has built in."""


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
    content = {"version": _VERSION, "shader": dataclasses.asdict(shader)}
    return json.dumps(content | {"spirv": base64.b64encode(spirv).decode()}).encode()


def add_shader(path: Path) -> str:
    """Make a compiled shader known, and return the name by which to launch it."""
    try:
        content = from_json(dict[str, Any], json.loads(_read(path)), "shader")
        if (version := content["version"]) != _VERSION:
            raise UnsupportedError(f"{path} has version {version!r}; compile it with this vkpte")
        shader: Shader = from_json(Shader, content["shader"], "shader")
        spirv = base64.b64decode(content["spirv"], validate=True)
        if hashlib.sha256(spirv).hexdigest() != shader.spirv_sha256:
            raise ValueError("its code does not match its SHA256")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise FormatError(f"{path} is not from `vkpte compile-shader`: {error}") from None
    name = f"{path.stem}-{shader.spirv_sha256[:8]}"
    shaders.add(name, shader, spirv)
    return name


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise FileError(f"{path}: cannot read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not text in UTF-8") from None
