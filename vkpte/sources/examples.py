"""Chooses a model's inputs from what its preprocessors give, and finds which may be omitted."""

from dataclasses import dataclass, field
from typing import Any

import torch

from serialization.errors import InputError
from vkpte.sources.made_up import Tensors, is_sequence, made_up_inputs
from vkpte.sources.preprocessors import Preprocessors
from vulkan_backend.compat import pytree
from vulkan_backend.compat.programs import attributes_restored
from vulkan_backend.compat.quiet import quiet

_SAME = 1e-4
"""How far two ways to compute an output may round apart, as a share of its largest value."""


@dataclass
class Examples:
    samples: list[Tensors]
    """Each has the file's inputs in their order. The first is the one to trace."""
    origin: str
    fills: dict[str, int] = field(default_factory=dict)
    """The optional inputs, each with the value that the model assumes in its absence."""
    notes: list[str] = field(default_factory=list)


def make_examples(
    source: str,
    model: Any,
    preprocessors: Preprocessors,
    batch: int,
    length: int | None,
    max_batch: int | None,
    max_length: int | None,
) -> Examples:
    """The inputs that the configuration implies come first, so their positions never change."""
    main, template = model.main_input_name, made_up_inputs(model, batch, length, max_length)
    with quiet(), torch.no_grad():
        real = preprocessors.run(template, batch)
        if main not in real | template:
            cause = "".join(f" ({line})" for line in preprocessors.notes)
            raise InputError(
                f"cannot make up the input '{main}' of this model{cause}; give example inputs"
            )
        required = list(dict.fromkeys([main, *template]))
        first = template | real
        extras = [name for name in real if name not in required]
        fills, needed = _sort_extras(model, first, required, extras)
        names = [*required, *needed, *fills]

        # The second sample is padded, and differs in each size that is dynamic.
        if max_batch:
            batch = 1 if batch > 1 else min(3, max_batch)
        if max_length and is_sequence(main, first[main]):
            length = max(1, first[main].shape[1] * 3 // 4)
        other = made_up_inputs(model, batch, length, max_length)
        second = other | preprocessors.run(other, batch, padded=True)

    samples = [{name: each[name] for name in names if name in each} for each in (first, second)]
    if _are_equal(*samples):
        samples.pop()
    notes = preprocessors.notes
    if random := [name for name in required if name not in real]:
        notes.append(f"{source}: no preprocessor gives {_listed(random)}, so they are made up")
    if left_out := [name for name in extras if name not in names]:
        notes.append(
            f"{source}: the model can also take {_listed(left_out)}, which the file does not; "
            "give example inputs that hold them"
        )
    origin = f"a sample from its {' and '.join(preprocessors.parts)}" if real else "made-up inputs"
    return Examples(samples, origin, fills, notes)


def _sort_extras(
    model: Any, sample: Tensors, required: list[str], extras: list[str]
) -> tuple[dict[str, int], list[str]]:
    """The optional inputs with their fills, and those without which the model does not run.

    No signature says what an absent input stands for, so the model is asked: 0 is right for BERT's
    `token_type_ids`, but would add an embedding in GPT-2.
    """
    if not extras:
        return {}, []
    base = {name: sample[name] for name in required}
    if (without := _outputs(model, base)) is None:
        return {}, [] if _outputs(model, sample) is None else extras
    fills = {}
    for name in (name for name in extras if not sample[name].is_floating_point()):
        for fill in (1, 0) if name.endswith("mask") else (0, 1):
            if agree(_outputs(model, base | {name: torch.full_like(sample[name], fill)}), without):
                fills[name] = fill
                break
    return fills, []


def _outputs(model: Any, inputs: Tensors) -> list[torch.Tensor] | None:
    """None if the model refuses these inputs."""
    try:
        with attributes_restored(model):
            result = model(**inputs)
    except MemoryError:
        raise
    except Exception:
        return None
    return [leaf.double() for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]


def agree(got: list[torch.Tensor] | None, expected: list[torch.Tensor]) -> bool:
    return (
        got is not None
        and [t.shape for t in got] == [t.shape for t in expected]
        and all(
            torch.allclose(a, b, 0, _SAME * float(b.nan_to_num(0, 0, 0).abs().max()), True)
            for a, b in zip(got, expected, strict=True)
            if b.numel()
        )
    )


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return all(torch.equal(first[name], tensor) for name, tensor in second.items())


def _listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))
