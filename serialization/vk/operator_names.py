"""How operators are named in a Vulkan graph, and in the tables that list them."""

import re
from collections.abc import Iterator

from serialization.errors import InputError

PREFIX = "vkpte."
"""This prefix on an operator's name makes the C++ runtime refuse the file. Ours ignores it."""

CHECK = "vkpte.check.default"
"""One of the model's own checks. Its arguments are a tensor that must be true, and a message."""

RANDOM = "vkpte.random.default"
RANDOM_STATE = "vkpte.random"
"""The buffer that `RANDOM` reads: the seed's two int32, and a count of runs. A player sets it. In
the file it holds the 12 bytes of this name, by which the C player knows it."""

ROUTED_LINEAR = "vkpte.routed_linear.default"
WITH_KV_CACHE = "sdpa_with_kv_cache.default"
"""The C++ runtime's attention over a cache of its own."""

# Calls that only declare a constant or a buffer.
PREPACK = "et_vk.prepack.default"
BFLOAT16_BITS = "vkpte.bfloat16_bits.default"
JOINED = "vkpte.joined.default"
REPLACEABLE = "vkpte.replaceable.default"
STATE = "vkpte.state.default"
DECLARATIONS = PREPACK, BFLOAT16_BITS, JOINED, REPLACEABLE, STATE

# Layers whose weight is in a block format; see blocks.py.
LINEAR_BLOCKS = "vkpte.linear_blocks.default"
ROUTED_BLOCKS = "vkpte.routed_linear_blocks.default"
EMBEDDING_BLOCKS = "vkpte.embedding_blocks.default"


def overloads(entries: str, default: str = "default") -> Iterator[tuple[str, str]]:
    """Each name with each of its overloads. `name:A,B` lists two; a bare name has `default`."""
    for entry in entries.split():
        base, _, listed = entry.partition(":")
        for overload in (listed or default).split(","):
            yield base, overload


def full_names(entries: str) -> list[str]:
    """The entries as full names, such as "aten.add.Tensor". The default namespace is ATen's."""
    return [f"{'' if '.' in base else 'aten.'}{base}.{kind}" for base, kind in overloads(entries)]


def user_operator(name: str) -> str:
    """ "mylib::blur" or "mylib::blur.overload" as a graph names it."""
    if not isinstance(name, str) or not (match := re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", name)):
        raise InputError(f"{name!r} is no operator's name; give one such as 'mylib::blur'")
    return f"{match[1]}.{match[2]}.{match[3] or 'default'}"


def canonical_name(name: str) -> str:
    return name.removeprefix(PREFIX)


def short_name(name: str) -> str:
    return name.removeprefix("aten.").removesuffix(".default")
