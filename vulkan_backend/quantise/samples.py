"""The inputs that a model is calibrated on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import InputError, first_line
from vulkan_backend.compat import sizes
from vulkan_backend.frontend.capture import as_arguments
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs


@dataclass(frozen=True)
class Calibration:
    """Samples for `export(calibration=...)`, with what a plain list of them cannot say.

    Args:
        samples: a list of inputs, each in the form of `example_inputs`. With several methods, a
            dict of such lists by method name. Methods that share their weights need only one list.
        model: a module with the same weights, to run on the list in place of a method.
        logits: whether the outputs are logits, whose cost is a divergence and not a squared error.
        progress: called with how many steps are done, and how many there are.
    """

    samples: Sequence[Any] | Mapping[str, Sequence[Any]]
    _: KW_ONLY
    model: Any = None
    logits: bool = False
    progress: Callable[[int, int], None] | None = None

    @classmethod
    def of(cls, given: Any, quantize: str | None) -> "Calibration | None":
        """From the argument `calibration`."""
        if given is not None and not quantize:
            raise InputError("calibration improves quantised weights; give quantize or bits too")
        return given if given is None or isinstance(given, cls) else cls(given)

    def by_method(self, methods: Collection[str]) -> dict[str, Sequence[Any]]:
        given = self.samples
        if not isinstance(given, Mapping):
            if len(methods) > 1:
                raise InputError(f"calibration must be a dict keyed by some of {list(methods)}")
            given = dict.fromkeys(methods, given)
        elif not given or not given.keys() <= set(methods):
            raise InputError(
                f"calibration has the keys {list(given)}; give a list of samples, or a dict of "
                f"lists keyed by some of {list(methods)}"
            )
        for samples in given.values():
            if not isinstance(samples, list) or not samples:
                found = "empty" if isinstance(samples, list) else f"a {type(samples).__name__}"
                raise InputError(f"calibration is {found}; give a list of example inputs")
        return dict(given)


def flat_inputs(program: ExportedProgram, sample: Any, number: int) -> list[Any]:
    """The sample as the program's inputs, which it must suit."""
    label = f"calibration sample {number}"
    try:
        flat = program.call_spec.in_spec.flatten_up_to(as_arguments(label, sample))
    except ValueError as error:
        raise InputError(
            f"{label} is not in the form of the example inputs: {first_line(error)}"
        ) from None
    for at, node in enumerate(user_inputs(program)):
        example, value = nodes.example(node), flat[at]
        if not isinstance(example, torch.Tensor):
            continue
        if not (isinstance(value, torch.Tensor) and _suits(value, example)):
            found = type(value).__name__
            if isinstance(value, torch.Tensor):
                found = f"{nodes.dtype_name(value.dtype)}{list(value.shape)}"
            shape = [n if sizes.is_static(n) else f"<={sizes.bounds(n)[1]}" for n in example.shape]
            raise InputError(
                f"'{node.name}' is {found} in {label}, and the model takes "
                f"{nodes.dtype_name(example.dtype)}[{', '.join(map(str, shape))}]"
            )
        flat[at] = value.detach().to("cpu", example.dtype)
    return list(flat)


def _suits(value: torch.Tensor, example: torch.Tensor) -> bool:
    return (
        value.is_floating_point() == example.is_floating_point()
        and value.dim() == example.dim()
        and all(
            given == size if sizes.is_static(size) else given <= (sizes.bounds(size)[1] or given)
            for given, size in zip(value.shape, example.shape, strict=True)
        )
    )
