"""Refuses a size that was declared dynamic, and that the model's code fixed while it was traced."""

from torch.export import ExportedProgram

from serialization.errors import ExportError
from vulkan_backend.compat import guards, sizes
from vulkan_backend.frontend.interface import input_names
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs


def refuse_pinned_sizes(
    method: str, program: ExportedProgram, declared: list[list[int]], pins: guards.Pins
) -> None:
    """`declared` has each flat input's dynamic axes."""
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
