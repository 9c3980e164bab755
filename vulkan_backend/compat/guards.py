"""Guards: the conditions on symbolic sizes that torch records while it traces."""

import contextlib
import functools
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Branch = tuple[Any, Any]
"""The shape environment of a trace, and a condition that held in it."""
Pins = list[str]
"""The source lines at which tracing fixed a dynamic size, each as `file.py:12`."""

# torch's own code for strides and memory layouts, by file or by function.
_LAYOUT_CODE = re.compile(
    r"_prims_common|_reshape_view_helper|_collapse_view_helper|has_same_metadata"
)
_NEARBY = 4096
_STANDARD_LIBRARY = contextlib.__file__, functools.__file__


class TraceGuards:
    """What the trace that made `size` knows of all its symbols."""

    def __init__(self, size: torch.SymInt) -> None:
        self._shape_env = size.node.shape_env

    @property
    def were_saved(self) -> bool:
        """Whether the program was loaded from a .pt2 file, so that `saved_guards` has them."""
        return not self._shape_env.var_to_sources

    @property
    def example_values(self) -> dict[Any, Any]:
        """The value of each symbol in the example inputs."""
        return dict(self._shape_env.backed_var_to_val)

    def simplify(self, expr: Any) -> Any:
        """`expr` with the replacements that tracing has found for its symbols."""
        return self._shape_env.replace(expr)

    def recorded(self) -> Iterator[tuple[Any, str]]:
        """Each guard with the file that caused it, except those about torch's memory layouts."""
        for guard in self._shape_env.guards:
            place = guard.sloc.framework_loc
            filename = getattr(place, "filename", str(place))
            if not _LAYOUT_CODE.search(f"{filename} {getattr(place, 'name', '')}"):
                yield guard.expr, filename

    def pinning_guard(self, size: torch.SymInt) -> str | None:
        """The source line of a guard, such as `h * w == 35`, that allows no other value."""
        examples = self.example_values
        for guard, symbol in itertools.product(self._shape_env.guards, size.node.expr.free_symbols):
            expr = self.simplify(guard.expr)
            if not (isinstance(expr, sympy.Eq) and expr.rhs.is_number and expr.has(symbol)):
                continue
            if len(expr.free_symbols) > 1 and (expr.lhs.is_Add or not expr.lhs.is_polynomial()):
                continue  # It relates two sizes, which may well change together.
            own, span = int(examples[symbol]), self._shape_env.var_to_range[symbol]
            near = (own + sign * step for step in range(1, _NEARBY) for sign in (1, -1))
            others = (sympy.Integer(value) for value in near if span.lower <= value <= span.upper)
            if not any(expr.xreplace(examples | {symbol: value}) for value in others):
                place = guard.sloc.framework_loc
                if isinstance(place, traceback.FrameSummary):
                    return f"{os.path.basename(place.filename)}:{place.lineno}"
                return str(place)
        return None

    def own_branches(self, branches: list[Branch]) -> list[Any]:
        """The conditions of the branches that were taken in this trace, simplified."""
        return [self.simplify(expr) for env, expr in branches if env is self._shape_env]


def saved_guards(program: ExportedProgram) -> list[str]:
    """The guards as Python text, such as `L['x'].size()[0] > 3`."""
    return list(program._guards_code)


def is_data_dependent(error: BaseException) -> bool:
    """Whether tracing failed because a branch or a size depends on a tensor's values."""
    return isinstance(error, GuardOnDataDependentSymNode)


@contextmanager
def recorded_branches(is_ignored: Callable[[str], bool]) -> Iterator[list[Branch]]:
    """Record each branch on a symbolic size, unless `is_ignored` accepts its file's name."""
    branches: list[Branch] = []
    decide = torch.SymBool.__bool__

    def record(condition: Any) -> bool:
        taken, node = bool(decide(condition)), condition.node
        # Only the file's name is read, because holding a frame would keep its tensors alive.
        if hasattr(node, "expr") and not is_ignored(sys._getframe(1).f_code.co_filename):
            branches.append((node.shape_env, node.expr if taken else ~node.expr))
        return taken

    # torch credits a guard to the nearest frame outside its own files. That must be the caller and
    # not `record`, so `record` takes the file name of the function that it replaces.
    record.__code__ = record.__code__.replace(co_filename=decide.__code__.co_filename)
    with mock.patch.object(torch.SymBool, "__bool__", record):
        yield branches


@contextmanager
def recorded_pins(is_model_code: Callable[[str], bool]) -> Iterator[Pins]:
    """Record the model's line each time that tracing replaces an input's size with a number.

    If it finds such a number only afterwards, the lines are those that equated a size with one.
    """
    pins: Pins = []
    equations: Pins = []
    replace, guard = ShapeEnv._set_replacement, ShapeEnv._maybe_guard_rel

    def model_line() -> Pins:
        for frame, line in traceback.walk_stack(None):
            filename = frame.f_code.co_filename
            if frame.f_code is torch.export.export.__code__:
                break
            if is_model_code(filename) and not filename.startswith(_STANDARD_LIBRARY):
                return [f"{os.path.basename(filename)}:{line}"]
        return []

    def replaced(env: Any, symbol: Any, value: Any, *more: Any, **named: Any) -> None:
        if value.is_number and symbol in env.backed_var_to_val and symbol not in env.replacements:
            pins.extend(model_line())
        replace(env, symbol, value, *more, **named)

    def guarded(env: Any, expr: Any) -> None:
        if isinstance(expr, sympy.Eq) and expr.rhs.is_number and expr.rhs != 0:
            equations.extend(model_line())
        guard(env, expr)

    for ours in replaced, guarded:
        ours.__code__ = ours.__code__.replace(co_filename=replace.__code__.co_filename)
    with mock.patch.multiple(ShapeEnv, _set_replacement=replaced, _maybe_guard_rel=guarded):
        yield pins
    pins += [] if pins else equations


def is_pinned_size(error: BaseException) -> bool:
    """Whether tracing failed because the model fixed a size that was declared dynamic."""
    return "specialized it to be a constant" in str(error) or "static shape of" in str(error)


def holds_within(expr: Any, ranges: Mapping[Any, tuple[int, int]]) -> bool:
    """Whether the condition is certainly true while each symbol is within its range."""
    spans = {symbol: ValueRanges(*span) for symbol, span in ranges.items()}
    try:
        return bound_sympy(expr, spans).lower is sympy.true
    except Exception:  # The analysis lacks some functions, and then proves nothing.
        return False


def as_python(expr: Any, texts: dict[Any, str]) -> str:
    """The expression as Python text, with `texts` in the place of its symbols."""
    return str(_Printer(texts).doprint(expr))


class _Printer(PythonPrinter):
    def __init__(self, texts: dict[Any, str]) -> None:
        super().__init__()
        self._texts = texts

    def _print_Symbol(self, symbol: Any) -> str:
        return self._texts.get(symbol, symbol.name + "?")
