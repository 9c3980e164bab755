"""GLSL sources, their committed SPIR-V, and the manifest of what each shader takes."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# `importlib.resources` would import 2 MiB of modules for archives.
_COMPILED = Path(__file__).with_name("spirv")
_added: dict[str, bytes] = {}


@dataclass(frozen=True)
class Shader:
    operands: list[str]
    """By binding. The status word follows them."""
    outputs: list[str]
    arguments: dict[str, str]
    """Name to `struct` format, in order."""
    constants: dict[str, int]
    """Name to specialisation id."""
    cases: dict[str, int]
    """The values of constants that select a `case`, such as OP_ADD."""
    links: int
    """How long a chain of elementwise functions it can apply."""
    subgroups: bool
    """Whether it needs full subgroups of a known size."""
    source_sha256: str
    spirv_sha256: str


@functools.cache
def manifest() -> dict[str, Shader]:
    text = (_COMPILED / "manifest.json").read_text()
    return {name: Shader(**entry) for name, entry in json.loads(text).items()}


def add(name: str, shader: Shader, code: bytes) -> None:
    """For a user's own shader."""
    manifest()[name], _added[name] = shader, code


def spirv(shader: str) -> bytes:
    return _added.get(shader) or (_COMPILED / f"{shader}.spv").read_bytes()


class ShaderWork:
    """One run of a user's shader.

    Args:
        shapes: of each result.
        threads: how many to start. The default is one for each element of the first result.
        arguments: the values of the shader's ARGUMENTS. One called `count` is `threads` by default.
    """

    def __init__(
        self, *shapes: Sequence[int], threads: int | None = None, **arguments: float
    ) -> None:
        self.shapes, self.threads, self.arguments = shapes, threads, arguments

    def __repr__(self) -> str:
        return f"ShaderWork{self.shapes}"
