"""Spells the functions of a size that a file cannot name with those that it can."""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from vulkan_backend.fx import nodes
from vulkan_backend.fx.editing import insert_call


def respell_size_function(node: Node) -> None:
    is_integer = isinstance(nodes.example(node), torch.SymInt)
    if is_integer and (spelled := _spelled(node)) is not None:
        node.replace_all_uses_with(spelled)


def _spelled(node: Node) -> Any:
    call = functools.partial(insert_call, node)
    match node.target, *node.args:
        case operator.pow, size, int(power) if power > 0:
            return functools.reduce(functools.partial(call, operator.mul), [size] * power)
        case operator.lshift, size, int(bits):
            return call(operator.mul, size, 1 << bits)
        case operator.rshift, size, int(bits):
            return call(operator.floordiv, size, 1 << bits)
        case operator.and_, size, int(mask) if mask >= 0 and not mask & mask + 1:
            return call(operator.mod, size, mask + 1)
        case operator.abs, size:
            return call(torch.sym_max, size, call(operator.neg, size))
        case math.floor, number:
            return call(operator.neg, call(math.ceil, call(operator.neg, number)))
    return None
