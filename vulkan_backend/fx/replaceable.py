"""Which weights a caller may replace at run time, and by what names."""

import difflib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from serialization.errors import InputError
from vulkan_backend.fx.signature import FxSignature
from vulkan_backend.ir.constant import identity

Replaceable = Sequence[str] | Mapping[str, torch.Tensor]
"""Patterns for the weights' own names, or the weights by the names that they are to have."""

Names = Mapping[Hashable, tuple[str, ...]]
"""By the identity of a weight's tensor. Tied weights have several."""


def matching(weights: Iterable[tuple[str, Any]], wanted: Replaceable) -> dict[str, torch.Tensor]:
    """The named weights that the patterns match, and those that are tied to them."""
    if isinstance(wanted, Mapping):
        if not all(isinstance(n, str) and torch.is_tensor(t) for n, t in wanted.items()):
            raise InputError("replaceable must map names to the model's own tensors")
        return dict(wanted)
    if not isinstance(wanted, list | tuple) or not all(isinstance(p, str) for p in wanted):
        raise InputError(f"replaceable is {wanted!r}; give a list of patterns, such as ['head.*']")
    tensors: dict[str, torch.Tensor] = {}
    ambiguous = set()
    for name, tensor in weights if wanted else ():
        if tensor.numel() and identity(tensors.setdefault(name, tensor)) != identity(tensor):
            ambiguous.add(name)
    chosen: set[Hashable] = set()
    for pattern in wanted:
        if not (found := [name for name in tensors if fnmatchcase(name, pattern)]):
            close = difflib.get_close_matches(pattern, tensors, cutoff=0)
            raise InputError(f"replaceable has {pattern!r}, which is no weight; some are {close}")
        for name in ambiguous.intersection(found):
            raise InputError(f"{name!r} is a different weight in two methods; name them in a dict")
        chosen.update(identity(tensors[name]) for name in found)
    return {name: tensor for name, tensor in tensors.items() if identity(tensor) in chosen}


def replaceable_names(
    signatures: Iterable[FxSignature], wanted: Replaceable, states: Collection[Hashable]
) -> Names:
    weights = [(w.name, w.tensor) for each in signatures for w in each.weights.values()]
    chosen, names = matching(weights, wanted), dict[Hashable, tuple[str, ...]]()
    known = {identity(tensor) for _, tensor in weights} if chosen else ()
    for name, tensor in chosen.items():
        if (key := identity(tensor)) not in known:
            raise InputError(f"the replaceable {name!r} is not one of the model's tensors")
        if key in states:
            raise InputError(f"{name!r} cannot be replaceable, because the model writes to it")
        names[key] = (*names.get(key, ()), name)
    return names
