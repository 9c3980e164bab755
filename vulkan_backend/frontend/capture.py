"""From what the user gave `export()` to an ExportedProgram, with errors that name the place."""

import contextlib
import copy
import dataclasses
import io
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.func import functional_call

from serialization.errors import ExportError, InputError
from serialization.extras.conditions import Size
from vulkan_backend.compat import dims, guards, items, programs, pytree, sizes
from vulkan_backend.compat.programs import masks_taken_as_they_are
from vulkan_backend.frontend.declared_sizes import shapes_of
from vulkan_backend.frontend.interface import input_names
from vulkan_backend.frontend.scalars import Scalars
from vulkan_backend.fx import nodes
from vulkan_backend.fx.failures import DEPENDS_ON_DATA, called_function, cause_of, export_step
from vulkan_backend.fx.signature import user_inputs
from vulkan_backend.ir.graph import Origin

_NO_CUSTOM_CLASSES = "which no .pte can call; take the call out, and store it with objects="


def by_method(model: Any, examples: Any, dynamic_shapes: Any) -> dict[str, tuple[Any, Any, Any]]:
    """Each method's model, examples and dynamic shapes."""
    methods = {"forward": (model, examples, dynamic_shapes)}
    if isinstance(model, Mapping):
        if not model or not all(isinstance(name, str) and name for name in model):
            raise InputError(
                "model must map one or more method names to modules or exported programs"
            )
        inputs = _by_method("example_inputs", examples, model)
        shapes = _by_method("dynamic_shapes", dynamic_shapes, model)
        methods = {name: (each, inputs.get(name), shapes.get(name)) for name, each in model.items()}
    for name, (each, _, shapes) in methods.items():
        _check_model(name, each, shapes)
    return methods


def capture(model: Any, inputs: Any) -> ExportedProgram:
    """A module's program for these very sizes. An exported program is returned as it is."""
    _check_model("forward", model, None)
    if not isinstance(model, ExportedProgram):
        model, _ = trace("forward", model, _distinct(as_arguments("forward", inputs)))
    refuse_custom_classes(model)
    return model


def _by_method(what: str, given: Any, methods: Mapping[str, Any]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not given.keys() <= methods.keys():
        raise InputError(f"{what} must be a dict keyed by the method names {list(methods)}")
    return given


def _check_model(name: str, model: Any, dynamic_shapes: Any) -> None:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                f"method '{name}' is already exported; give dynamic_shapes to torch.export.export"
            )
        _require_cpu((*model.state_dict.items(), *model.constants.items()))
    elif isinstance(model, torch.nn.Module):
        _require_cpu((*model.named_parameters(), *model.named_buffers()))
    else:
        raise InputError(
            f"method '{name}' is a {type(model).__name__}; give an nn.Module or an ExportedProgram"
        )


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


def listed_examples(name: str, given: Any) -> list[Any]:
    """The positional and the keyword arguments of one example, or of each in a list."""
    is_list = isinstance(given, list) and all(isinstance(x, tuple | Mapping) for x in given)
    return [_distinct(as_arguments(name, x)) for x in (given if is_list and given else [given])]


def declared_axes(
    name: str, model: torch.nn.Module, inputs: Any, shapes: Any
) -> dict[Size, dims.Declared]:
    with export_step(f"read the dynamic_shapes of '{name}'"):
        found = dims.declared_axes(model, inputs, shapes) if shapes else {}
    known = shapes_of(inputs)
    for position, axis in found.keys() - known.keys():
        raise ExportError(
            f"dynamic_shapes names axis {axis!r}, which input {position} of '{name}' lacks"
        )
    return found


def try_out(model: torch.nn.Module, inputs: Any, stand_in: torch.nn.Module | None = None) -> Any:
    """The outputs, buffers and inputs after a call that leaves the model and the inputs unchanged.

    `stand_in` is called in the model's place, with the model's buffers.
    """
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    inputs, called = copy.deepcopy(inputs), model if stand_in is None else stand_in
    with programs.attributes_restored(model), torch.random.fork_rng(devices=[]):
        return functional_call(called, buffers, *inputs), buffers, inputs


def runs(model: torch.nn.Module, inputs: Any) -> bool:
    """Whether the model itself takes these inputs."""
    try:
        try_out(model, inputs)
    except Exception:  # The model's own code may raise anything.
        return False
    return True


def trace(
    name: str,
    model: torch.nn.Module,
    inputs: Any,
    dynamic_shapes: Any = None,
    scalars: Scalars | None = None,
    proves_guards: bool = True,
) -> tuple[ExportedProgram, guards.Pins]:
    """With `proves_guards`, all that tracing assumes must hold for every size of a named Dim."""
    try:
        with (
            torch.no_grad(),
            contextlib.redirect_stderr(io.StringIO()),  # On a failure, torch prints the graph.
            contextlib.nullcontext() if proves_guards else dims.unproven_guards_kept(),
            programs.traced_checks(),
            programs.attributes_restored(model),
            sizes.symbolic_roots(),
            items.known_items(model, (scalars or Scalars()).number),
            guards.recorded_pins(nodes.is_model_code) as pins,
        ):
            return torch.export.export(model, *inputs, dynamic_shapes=dynamic_shapes), pins
    except Exception as error:
        cause = cause_of(error)
        if "Cache'>" in cause:
            cause += " Set model.config.use_cache = False."
        if "__torch__.torch.classes" in cause or "fake class" in cause:
            held = ", ".join(_custom_objects(model))
            cause = f"it uses the custom-class object '{held}', {_NO_CUSTOM_CLASSES}"
        if guards.is_data_dependent(error):
            cause = DEPENDS_ON_DATA
        elif pins and guards.is_pinned_size(error):
            cause = f"a size that is declared dynamic is fixed{describe_pins(pins)}. {cause}"
        place, function = _place_of(error, model), called_function(error)
        cause += f" (in the call of {function})" if function else ""
        raise ExportError(f"torch.export cannot trace '{name}'{place}: {cause}") from error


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


def refuse_custom_classes(program: ExportedProgram) -> None:
    objects = program.graph_signature.inputs_to_lifted_custom_objs
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in objects and node.users:
            user = next(iter(node.users))
            raise ExportError(
                f"node '{user.name}' in {nodes.origin(user)} calls the custom-class object "
                f"'{objects[node.name]}', {_NO_CUSTOM_CLASSES}"
            )


def pinned_size(
    method: str, program: ExportedProgram, declared: Iterable[Size], pins: guards.Pins
) -> ExportError | None:
    """The error for the first of these dynamic axes that the model's code fixed in tracing."""
    names, inputs = input_names(program), user_inputs(program)
    for position, axis in declared:
        size, places = nodes.example(inputs[position]).shape[axis], pins
        if not sizes.is_static(size):
            if (place := guards.TraceGuards(size).pinning_guard(size)) is None:
                continue
            places = pins or [place]
        return ExportError(
            f"axis {axis} of '{names[position]}' is declared dynamic, but {method} fixes it to its "
            f"example's size{describe_pins(places)}"
        )
    return None


def describe_pins(pins: guards.Pins) -> str:
    """The end of a message about a size that got fixed: where that happened, and what to do."""
    places = f" at {' and '.join(dict.fromkeys(pins))}" if pins else ""
    return (
        f"{places}; keep it from becoming a Python number, as int() makes it, or give a list of "
        "examples, one for each size"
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
