"""Users' own operators on the GPU: a shape function and a shader."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Any

from runtime_shim.compiler.kernels.elementwise import copy_of
from runtime_shim.compiler.operators.registry import OPERATORS, Operator
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.shaders import ShaderWork, manifest
from runtime_shim.compiler.symbolic import pinned
from runtime_shim.compiler.tensor import Tensor
from serialization.errors import InputError, first_line


def add_operator(name: str, shader: str, shape: Callable[..., ShaderWork]) -> None:
    if name in OPERATORS and not isinstance(OPERATORS[name].function, partial):
        raise InputError(f"{name} is one of vkpte's own operators")
    if taken := manifest()[shader].arguments.keys() & signature(Planner.launch).parameters.keys():
        raise InputError(f"the shader for {name} needs another name for its argument {min(taken)}")
    OPERATORS[name] = Operator(partial(_plan, shader, shape), ())


def _plan(
    shader: str, shape: Callable[..., ShaderWork], planner: Planner, *args: Any
) -> list[Tensor]:
    try:
        work = shape(*map(_described, args))
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"its shape function failed: {first_line(error)}") from error
    entry, dtypes = manifest()[shader], planner.call.dtypes
    if not isinstance(work, ShaderWork) or not all(map(_is_shape, work.shapes)):
        raise InputError(f"its shape function gave {work!r:.80}, and not a ShaderWork of shapes")
    tensors = [item for arg in args for item in _items(arg) if isinstance(item, Tensor)]
    inputs = [name for name in entry.operands if name not in entry.outputs]
    if len(tensors) > len(inputs) or not len(entry.outputs) == len(work.shapes) == len(dtypes):
        raise InputError(
            f"it has {len(tensors)} tensors and {len(dtypes)} results, but its shader has the "
            f"inputs {inputs} and outputs {entry.outputs}, and its shape function gave "
            f"{len(work.shapes)} shapes"
        )
    threads = math.prod(work.shapes[0]) if work.threads is None else work.threads
    arguments: dict[str, Any] = {"count": threads} if "count" in entry.arguments else {}
    arguments |= work.arguments
    if arguments.keys() != entry.arguments.keys():
        raise InputError(
            f"its shader takes {list(entry.arguments)}, but it is given {list(arguments)}"
        )
    results = [planner.empty(*pair) for pair in zip(work.shapes, dtypes, strict=True)]
    dense = (x if x.is_contiguous else copy_of(planner, x) for x in tensors)
    operands = dict([*zip(inputs, dense, strict=False), *zip(entry.outputs, results, strict=True)])
    planner.launch(shader, threads, [], {n: x for n, x in operands.items() if x.count}, **arguments)
    return results


def _items(arg: Any) -> list[Any]:
    return arg if isinstance(arg, list) else [arg]


def _described(arg: Any) -> Any:
    if isinstance(arg, list):
        return [_described(item) for item in arg]
    return tuple(map(pinned, arg.shape)) if isinstance(arg, Tensor) else pinned(arg)


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, Sequence) and all(isinstance(size, Integral) for size in shape)
