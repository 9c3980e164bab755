"""Bounds the lengths that a model predicts, as VITS does that of its speech.

Every size in a file needs a bound. Where the model gives none, it gets `max_predicted_size` and a
check that fails a run which passes it.
"""

import copy
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from serialization.errors import InputError
from vulkan_backend.compat import programs, sizes
from vulkan_backend.frontend.data_sizes import bound_new_size
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

aten = torch.ops.aten

MAX_PREDICTED_SIZE = 4096
_PLACE = "nn_module_stack", "stack_trace"


def checked_bound(given: Any) -> int:
    if type(given) is not int or given < 2:
        raise InputError(f"max_predicted_size is {given!r}; give a whole number of at least 2")
    return given


def bound_predicted_sizes(program: ExportedProgram, most: int) -> tuple[ExportedProgram, list[str]]:
    """The program with those checks, and a note for each."""
    if not _open_sizes(program.graph):
        return program, []
    module, notes = nodes.copy_module(program.graph_module), []
    for source, axis in _open_sizes(module.graph):
        after, origin = source.next, nodes.origin(source)
        place = f" in {origin}" if origin.module or origin.source else ""
        size = source if axis is None else insert_call(after, aten.sym_size.int, source, axis)
        fits = insert_call(after, operator.le, size, most)
        message = f"a predicted length is above {most}; export with a larger max_predicted_size"
        # As the model's own checks are traced: the first call keeps the text, the second the bound.
        flag = insert_call(after, aten.scalar_tensor.default, fits, dtype=torch.bool)
        for check, condition in (aten._assert_async.msg, flag), (aten._assert_scalar.default, fits):
            call = insert_call(after, check, condition, message)
            call.meta |= {key: source.meta[key] for key in _PLACE if key in source.meta}
        sizes.bound_from_above(nodes.example(size), most)
        notes.append(
            f"the length that is predicted{place} may be up to {most} (max_predicted_size)"
        )
    module.recompile()
    signature = copy.deepcopy(program.graph_signature)
    bounded = programs.with_graph(program, module, signature, program.state_dict, program.constants)
    return bounded, notes


def _open_sizes(graph: Graph) -> list[tuple[Node, int | None]]:
    """Where each size with no bound comes from: a number, or an axis of a call's result."""
    tensors = (v for node in graph.nodes for v in nodes.leaves(nodes.example(node)))
    shapes = (size for tensor in tensors for size in getattr(tensor, "shape", ()))
    wanted = {symbol for size in shapes for symbol in sizes.open_symbols(size)}
    found: dict[Any, tuple[Node, int | None]] = {}
    for node in graph.nodes if wanted else ():
        bound_new_size(node)
        value = nodes.example(node)
        for axis, size in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            is_open = isinstance(size, torch.SymInt) and sizes.open_symbols(size)
            if is_open and sizes.expression(size) in wanted:
                found.setdefault(sizes.expression(size), (node, axis))
    return list(found.values())
