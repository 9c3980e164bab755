"""Arithmetic on sizes."""

from functools import partial

from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.stock.rules.registry import RULES
from vulkan_backend.stock.writing.writer import Dim, Writer


def _size(w: Writer, x: IrTensor, axis: int) -> Dim:
    return w.dims(x)[axis]


def _arithmetic(name: str, w: Writer, left: Dim, right: Dim) -> Dim:
    return w.size(name, left, right)


def _remainder(w: Writer, left: Dim, right: Dim) -> Dim:
    return w.size("sub", left, w.size("mul", w.size("floordiv", left, right), right))


RULES.update({name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "floordiv")})
RULES.update({"sym_size.int": _size, "mod": _remainder, "neg": lambda w, n: w.size("sub", 0, n)})
