"""What tracing assumed of the inputs' sizes, as conditions that the runtime can check.

torch records a guard for every question about a size. Many concern only its own memory layouts, and
sizes that break those run rightly here, so they are left out.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import Any

import torch
from torch.export import ExportedProgram

from serialization.errors import ExportError
from serialization.extras.conditions import Condition, Size, in_names, size_name
from serialization.extras.metadata import InputInfo
from vulkan_backend.compat import guards, programs, pytree
from vulkan_backend.compat.sizes import expression
from vulkan_backend.frontend.capture import try_out
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import user_inputs

# Library code asks whether a size is 0 or 1 only to take a shortcut, so such guards are dropped.
_ABOUT_ONE = re.compile(r"((?! or | and |%|[^/]/[^/]).)* (!= \(?(0|1|-1)\)?|>= 2|> 1)")
_TORCH_FUNCTION = re.compile(r"torch\._?sym_(\w+)")


def is_library(filename: str) -> bool:
    return not nodes.is_model_code(filename) or "transformers" in PurePath(filename).parts


class InputSizes:
    """The symbols of a traced program, each in terms of the axis that it can be read from."""

    def __init__(self, program: ExportedProgram) -> None:
        self.axes: dict[Size, Any] = {}
        self.guards: guards.TraceGuards | None = None
        """The guards that tracing recorded, or None if no input has a dynamic size."""
        for position, value in enumerate(map(nodes.example, user_inputs(program))):
            for axis, size in enumerate(getattr(value, "shape", ())):
                if isinstance(size, torch.SymInt) and expression(size).free_symbols:
                    self.axes[position, axis] = expression(size)
                    self.guards = guards.TraceGuards(size)
        self._texts: dict[Any, str] = {}
        self.relations: list[str] = []
        """Conditions from the Dims: equal sizes for a shared one, a multiple for `4 * Dim`."""
        by_simplicity = sorted(self.axes.items(), key=lambda item: not item[1].is_Symbol)
        others = [(size, expr) for size, expr in by_simplicity if not self._define(size, expr)]
        self.relations += [f"{size_name(*size)} == {self.text(expr)}" for size, expr in others]

    def _define(self, size: Size, expr: Any) -> bool:
        """If the axis is `scale * symbol + shift` for a new symbol, define the symbol by it."""
        shift, term = expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol or symbol in self._texts:
            return False
        text = size_name(*size)
        if shift:
            text = f"({text} {'-' if shift > 0 else '+'} {abs(shift)})"
        if scale != 1:
            self.relations.append(f"{text} % {scale} == 0")
            text = f"({text} // {scale})"
        self._texts[symbol] = text
        return True

    def covers(self, expr: Any) -> bool:
        """Whether `expr` is about the inputs' sizes alone, and not about strides or data."""
        return bool(expr.free_symbols) and expr.free_symbols <= self._texts.keys()

    def text(self, expr: Any) -> str:
        return guards.as_python(expr, self._texts)

    def always_holds(self, expr: Any, inputs: Sequence[InputInfo], least: int = 0) -> bool:
        """Whether `expr` holds for all sizes of at least `least` within the inputs' bounds."""
        ranges = dict.fromkeys(expr.free_symbols, (least, 2**63))
        for (position, axis), symbol in self.axes.items():
            lows, highs = inputs[position].min_shape, inputs[position].max_shape
            if symbol in ranges and lows and highs:
                ranges[symbol] = min(max(lows[axis], least), highs[axis]), highs[axis]
        return guards.holds_within(expr, ranges)


def size_conditions(
    program: ExportedProgram, inputs: Sequence[InputInfo], branches: Iterable[Any] = ()
) -> list[str]:
    """The conditions as text. `branches` are further ones to include, in the program's symbols."""
    sizes = InputSizes(program)
    if sizes.guards is None:
        return []
    found = [(expr, False) for expr in (*branches, *_assertions(program))]
    found += [(expr, is_library(filename)) for expr, filename in sizes.guards.recorded()]
    texts = list(sizes.relations)
    for expr, from_library in found:
        expr = sizes.guards.simplify(expr)
        if sizes.covers(expr) and not sizes.always_holds(expr, inputs):
            text = sizes.text(expr)
            texts += [] if from_library and _ABOUT_ONE.fullmatch(text) else [text]
    if sizes.guards.were_saved:
        texts += [text for text in _saved_guards(program, inputs) if not _ABOUT_ONE.fullmatch(text)]
    return list(dict.fromkeys(_checked(text, inputs) for text in texts))


def _assertions(program: ExportedProgram) -> Iterator[Any]:
    """Conditions that torch left in the graph, where lowering drops them."""
    check = torch.ops.aten._assert_scalar.default
    for node in nodes.all_calls(program.graph_module):
        if nodes.overload(node) is check and isinstance(
            value := nodes.example(node.args[0]), torch.SymBool
        ):
            yield expression(value)


def _saved_guards(program: ExportedProgram, inputs: Sequence[InputInfo]) -> Iterator[str]:
    """A .pt2 file keeps its guards only as text, such as `L['x'].size()[0] > 3`."""
    positions = {item.name: position for position, item in enumerate(inputs)}

    def path(node: ast.expr) -> list[str]:
        match node:
            case ast.Subscript(value=value, slice=ast.Constant(value=key)):
                return [*path(value), str(key)]
            case ast.Attribute(value=value, attr=key):
                return [*path(value), key]
        return []

    class Rename(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            match node.value, node.slice:
                case ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int() as axis):
                    if (name := "_".join(path(tensor))) in positions:
                        return ast.Name(size_name(positions[name], axis))
            return node

    for code in guards.saved_guards(program):
        if not re.search(r"\.(stride|storage_offset)\(", code):
            yield ast.unparse(Rename().visit(ast.parse(code, mode="eval")))


def _checked(text: str, inputs: Sequence[InputInfo]) -> str:
    text = _TORCH_FUNCTION.sub(
        lambda m: m[1] if m[1] in ("float", "max", "min") else f"math.{m[1]}", text
    )
    try:
        return Condition(text).text
    except ValueError as error:
        assumed = in_names(text[:200], [item.name for item in inputs])
        raise ExportError(
            f"tracing assumed {assumed}, which the runtime cannot check ({error}); make these "
            "sizes static, or simplify the branch that depends on them"
        ) from None


def recorded_branches() -> AbstractContextManager[list[guards.Branch]]:
    """Collects the branches of the model's own code, while the model is traced inside it."""
    return guards.recorded_branches(is_ignored=is_library)


def branches_that_matter(
    model: Any, program: ExportedProgram, inputs: Sequence[InputInfo], branches: list[guards.Branch]
) -> Iterator[Any]:
    """The branches that a model's own code takes on sizes.

    Tracing assumes that a dynamic size is at least 2, so `if x.shape[0] > 1` leaves no guard. Such
    a branch is often a mere shortcut, and a size of 1 then runs rightly, so each one is tried.

    The conditions of those branches that an allowed size could break, with other results.
    """
    sizes = InputSizes(program)
    if sizes.guards is None:
        return
    for expr in dict.fromkeys(sizes.guards.own_branches(branches)):
        if not sizes.covers(expr) or sizes.always_holds(expr, inputs, least=1):
            continue
        values = None
        if sizes.always_holds(expr, inputs, least=2):
            values = _ones_that_break(expr, sizes.guards.example_values)
        if values is None or not _agree(model, program, _examples(program, sizes, values)):
            yield expr


def _ones_that_break(expr: Any, examples: dict[Any, Any]) -> dict[Any, Any] | None:
    """The examples' sizes, with as few of them set to 1 as make the condition false."""
    symbols = sorted(expr.free_symbols, key=str)
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            values = examples | dict.fromkeys(ones, 1)
            if not expr.subs(values):
                return values
    return None


def _examples(program: ExportedProgram, sizes: InputSizes, values: Mapping[Any, Any]) -> Any:
    flat, spec = pytree.tree_flatten(program.example_inputs)
    for (position, axis), expr in sizes.axes.items():
        flat[position] = flat[position].narrow(axis, 0, int(expr.subs(values)))
    random = torch.Generator().manual_seed(0)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        # Two different branches may well agree on zeros.
        if not tensor.is_floating_point():
            return tensor.detach()
        return tensor.detach() + torch.rand(tensor.shape, generator=random).to(tensor.dtype) / 8

    return pytree.tree_map_only(torch.Tensor, varied, pytree.tree_unflatten(flat, spec))


def _agree(model: torch.nn.Module, program: ExportedProgram, examples: Any) -> bool:
    try:
        traced = pytree.tree_leaves(try_out(model, examples, programs.unchecked_module(program)))
        own = pytree.tree_leaves(try_out(model, examples))
        torch.testing.assert_close(traced, own, rtol=1e-4, atol=1e-5, equal_nan=True)
    except Exception:  # The model's own code may raise anything at this size.
        return False
    return True
