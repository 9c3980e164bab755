"""`vkpte compile-shader`, and the option that makes a user's own operators known."""

import runpy
from pathlib import Path
from typing import Annotated

import typer

from serialization import FileError, VkpteError
from serialization.errors import first_line
from serialization.io.atomic import atomic_write
from vkpte.cli.options import check_writable
from vkpte.output import say


def compile_shader(
    source: Annotated[Path, typer.Argument(help="GLSL that includes operator.glsl.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the source's name with .shader.")
    ] = None,
) -> None:
    """Compile the shader of your own operator. It needs glslc and spirv-opt."""
    from runtime_shim.compiler.shaders import user_shaders

    output = output or source.with_suffix(".shader")
    check_writable([output], [source])
    content = user_shaders.compile_shader(source)
    with atomic_write(output) as file:
        file.write(content)
    say(f"{output}: give it to runtime_shim.register_shader")


def run_registrations(path: Path) -> None:
    try:
        runpy.run_path(str(path))
    except (VkpteError, MemoryError):
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise FileError(f"{path}: {type(error).__name__}: {first_line(error)}") from error
