"""From what the user gave `export()` to one ExportedProgram for each method."""

import contextlib
import dataclasses
import io
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError, InputError, first_line
from vulkan_backend.compat import guards, programs, pytree, sizes
from vulkan_backend.compat.programs import masks_taken_as_they_are
from vulkan_backend.frontend.interface import input_names
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs
from vulkan_backend.ir.graph import Origin

_NO_CUSTOM_CLASSES = "which no .pte can call; take the call out, and store it with objects="


def capture(model: Any, example_inputs: Any, dynamic_shapes: Any) -> dict[str, ExportedProgram]:
    if not isinstance(model, Mapping):
        return {"forward": _capture_method("forward", model, example_inputs, dynamic_shapes)}
    if not model or not all(isinstance(name, str) and name for name in model):
        raise InputError("model must map one or more method names to modules or exported programs")
    inputs = _by_method("example_inputs", example_inputs, model)
    shapes = _by_method("dynamic_shapes", dynamic_shapes, model)
    return {
        name: _capture_method(name, method, inputs.get(name), shapes.get(name))
        for name, method in model.items()
    }


def _by_method(what: str, given: Any, methods: Mapping[str, Any]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not given.keys() <= methods.keys():
        raise InputError(f"{what} must be a dict keyed by the method names {list(methods)}")
    return given


def _capture_method(name: str, model: Any, inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                f"method '{name}' is already exported; give dynamic_shapes to torch.export.export"
            )
        _require_cpu((*model.state_dict.items(), *model.constants.items()))
        program = model
    elif isinstance(model, torch.nn.Module):
        _require_cpu((*model.named_parameters(), *model.named_buffers()))
        program = _trace(name, model, inputs, dynamic_shapes)
    else:
        raise InputError(
            f"method '{name}' is a {type(model).__name__}; give an nn.Module or an ExportedProgram"
        )
    _refuse_custom_classes(program)
    return program


def _require_cpu(weights: Iterable[tuple[str, Any]]) -> None:
    for weight, tensor in weights:
        if isinstance(tensor, torch.Tensor) and tensor.device.type != "cpu":
            raise InputError(f"'{weight}' is on the {tensor.device} device; move it to the CPU")


def as_arguments(name: str, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list | Mapping):
        raise InputError(
            f"the example inputs of '{name}' are {type(inputs).__name__}; give a tuple of "
            "positional arguments or a dict of keyword arguments"
        )
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def _trace(name: str, model: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    args, kwargs = _distinct(as_arguments(name, inputs))
    try:
        with (
            torch.no_grad(),
            contextlib.redirect_stderr(io.StringIO()),  # On a failure, torch prints the graph.
            programs.traced_checks(),
            programs.attributes_restored(model),
            guards.recorded_pins(nodes.is_model_code) as pins,
        ):
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        cause = first_line(error)
        if "Cache'>" in cause:
            cause += " Set model.config.use_cache = False."
        if "__torch__.torch.classes" in cause or "fake class" in cause:
            held = ", ".join(_custom_objects(model))
            cause = f"it uses the custom-class object '{held}', {_NO_CUSTOM_CLASSES}"
        if guards.is_data_dependent(error):
            cause = (
                "a branch or a size depends on a tensor's values; use torch.where or torch.cond, "
                f"or bound the number with torch._check. {cause}"
            )
        elif pins and guards.is_pinned_size(error):
            cause = f"a size that is declared dynamic is fixed{describe_pins(pins)}. {cause}"
        place = _place_of(error, model)
        raise ExportError(f"torch.export cannot trace '{name}'{place}: {cause}") from error
    if dynamic_shapes:
        declared = programs.dynamic_axes(model, (args, kwargs), dynamic_shapes)
        refuse_pinned_sizes(name, program, declared, pins)
    return program


def _place_of(error: BaseException, model: torch.nn.Module) -> str:
    """The innermost layer that was running, and the last line outside torch."""
    paths = {programs.module_identity(module): path for path, module in model.named_modules()}
    layer, source, inside = "", "", False
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, torch.nn.Module) and programs.module_identity(owner) in paths:
            layer, inside = paths[programs.module_identity(owner)], True
        if inside and nodes.is_model_code(frame.f_code.co_filename):
            source = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    if layer:
        return f" in {Origin('', module=layer, source=source)}"
    return f" at {source}" if source else ""


def _custom_objects(model: torch.nn.Module) -> list[str]:
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.ScriptObject)
    ]


def _distinct(inputs: Any) -> Any:
    """Clone each example input that shares memory with an earlier one.

    Given one tensor twice, tracing assumes that the two inputs are always the same. Given a view
    and its base, it makes the base's sizes dynamic.
    """
    seen: set[int] = set()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        base = id(programs.view_base(tensor))
        repeated = base in seen
        seen.add(base)
        return tensor.clone() if repeated else tensor

    return pytree.tree_map_only(torch.Tensor, own, inputs)


def _refuse_custom_classes(program: ExportedProgram) -> None:
    objects = program.graph_signature.inputs_to_lifted_custom_objs
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in objects and node.users:
            user = next(iter(node.users))
            raise ExportError(
                f"node '{user.name}' in {nodes.origin(user)} calls the custom-class object "
                f"'{objects[node.name]}', {_NO_CUSTOM_CLASSES}"
            )


def refuse_pinned_sizes(
    method: str, program: ExportedProgram, declared: list[list[int]], pins: guards.Pins
) -> None:
    """Refuse a size that was declared dynamic, but that the model's code fixed in tracing.

    `declared` has each flat input's dynamic axes.
    """
    inputs = zip(input_names(program), user_inputs(program), declared, strict=True)
    for name, node, axes in inputs:
        for axis in axes:
            size, places = nodes.example(node).shape[axis], pins
            if not sizes.is_static(size):
                if (place := guards.TraceGuards(size).pinning_guard(size)) is None:
                    continue
                places = [place]
            raise ExportError(
                f"axis {axis} of '{name}' is declared dynamic, but {method} fixes it to its "
                f"example's size{describe_pins(places)}"
            )


def describe_pins(pins: guards.Pins) -> str:
    """The end of a message about a size that got fixed: where that happened, and what to do."""
    places = f" at {' and '.join(dict.fromkeys(pins))}" if pins else ""
    return (
        f"{places}; keep it from becoming a Python number, as int() makes it, or declare it static"
    )


@contextmanager
def without_traps(models: Iterable[Any], examples: Any) -> Iterator[None]:
    """Lets ordinary model code trace that `torch.export` would refuse.

    Inside, the plain dataclasses that the models take or return count as tuples with names.
    """
    with ExitStack() as stack:

        def learn(*values: Any) -> None:
            for leaf in pytree.tree_leaves(values):
                if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                    stack.enter_context(pytree.as_node(type(leaf)))
                    learn(leaf)

        learn(examples)
        for model in models:
            if isinstance(model, torch.nn.Module):
                stack.enter_context(model.register_forward_hook(lambda _, __, out: learn(out)))
        stack.enter_context(masks_taken_as_they_are())
        yield
