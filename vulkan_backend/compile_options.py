"""Translate the arguments of ExecuTorch's own `VulkanPartitioner` into our options."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from serialization.errors import InputError, UnsupportedError
from serialization.operator_table import OPERATORS
from vulkan_backend.compat import schemas
from vulkan_backend.fx import nodes
from vulkan_backend.options import TEXTURE_LIMITS, Options
from vulkan_backend.partition.selection import Selection
from vulkan_backend.targets import target_for

_SWITCHES = (
    *("force_fp16", "require_dynamic_shapes", "skip_bool_tensors", "skip_memory_planning"),
    *("small_texture_limits", "downcast_64_bit", "alias_buffer_mutations"),
)
_LIMITS = ("texture_limits", "buffer_limit")
_ALWAYS_ON = {
    "downcast_64_bit": "the GPU always holds 64-bit tensors in 32 bits",
    "alias_buffer_mutations": "a buffer always stays on the GPU when it can",
}


def read_selection(
    options: Options, compile_options: Any, blocklist: Any, allowlist: Any
) -> Selection:
    given = {} if compile_options is None else compile_options
    if not isinstance(given, Mapping):
        raise InputError(f"compile_options is a {type(given).__name__}; give a dict")
    for key, value in given.items():
        if key not in (*_SWITCHES, *_LIMITS):
            known = ", ".join(sorted((*_SWITCHES, *_LIMITS)))
            raise UnsupportedError(
                f"the compile option {key!r} is not implemented; these are: {known}"
            )
        if key in _SWITCHES and type(value) is not bool:
            raise InputError(f"the compile option {key!r} is {value!r}; give True or False")
        if key in _ALWAYS_ON and not value:
            raise UnsupportedError(f"{key}=False is not implemented: {_ALWAYS_ON[key]}")
    # Every delegated call follows dynamic shapes, and the default texture limits are the small
    # ones, so `require_dynamic_shapes` and `small_texture_limits` hold already.
    options = replace(
        options,
        precision="fp16" if given.get("force_fp16") else options.precision,
        texture_limits=given.get("texture_limits", TEXTURE_LIMITS),
        buffer_limit=given.get("buffer_limit"),
        plan_memory=not given.get("skip_memory_planning"),
    )
    return Selection(
        target_for(options),
        _names("operator_blocklist", () if blocklist is None else blocklist),
        None if allowlist is None else _names("operator_allowlist", allowlist),
        given.get("skip_bool_tensors", False),
    )


def _names(what: str, entries: Any) -> frozenset[str]:
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise InputError(f"{what} is a {type(entries).__name__}; give a list of operators")
    return frozenset(_name(what, entry) for entry in entries)


def _name(what: str, entry: Any) -> str:
    op = entry
    if isinstance(entry, str):
        if entry in OPERATORS:
            return entry
        op = functools.reduce(lambda at, part: getattr(at, part, None), entry.split("."), torch.ops)
    if (op := schemas.as_overload(op)) is None:
        raise InputError(
            f"{what} holds {entry!r}, which is no operator overload; give one such as "
            "torch.ops.aten.add.Tensor, its edge twin, or the name 'aten.add.Tensor'"
        )
    return nodes.overload_name(op)
