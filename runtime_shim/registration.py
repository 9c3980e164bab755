"""`register_shader()`. It imports the planner only when it is called."""

import os
from collections.abc import Callable
from pathlib import Path

from runtime_shim.compiler.shaders import ShaderWork
from serialization import InputError
from serialization.vk.operator_names import user_operator


def register_shader(
    name: str, shader: str | os.PathLike[str], shape: Callable[..., ShaderWork]
) -> None:
    """Run one of your own operators on the GPU, in the programs that are loaded from now on.

    Args:
        name: as torch has it, such as "mylib::blur" or "mylib::blur.overload".
        shader: a file from `vkpte compile-shader`. Its INPUTs get the call's tensors in their
            order, row-major.
        shape: takes all the schema's arguments by position, with shapes in place of tensors. It is
            called once for each new set of shapes.
    """
    from runtime_shim.compiler.operators.users import add_operator
    from runtime_shim.compiler.shaders.user_shaders import add_shader

    if not callable(shape):
        raise InputError(f"the shape function for {name!r} is a {type(shape).__name__}")
    add_operator(user_operator(name), add_shader(Path(shader)), shape)
