"""Keeps complex numbers on the GPU, as arithmetic on their real and imaginary parts.

Each complex call is traced again as a function of those parts. Where a complex tensor comes from
or goes to the host, it is only viewed as pairs. A rule in `RULES` takes the call's own arguments.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from vulkan_backend.compat import own_operators, programs
from vulkan_backend.frontend.decompose import call_tracer
from vulkan_backend.fx import nodes
from vulkan_backend.fx.nodes import insert_call

aten = torch.ops.aten

_LARGEST_POWER = 16  # A whole power up to this is a few exact products.


@dataclass(frozen=True)
class ComplexParts:
    """Like a Python number, it has `real` and `imag`."""

    real: Any
    imag: Any


def _parts(x: Any) -> ComplexParts:
    if isinstance(x, Tensor):
        return ComplexParts(x, torch.zeros_like(x))
    return (
        ComplexParts(x.real, x.imag)
        if isinstance(x, ComplexParts | complex)
        else ComplexParts(x, 0)
    )


def _is_real(x: Any) -> bool:
    return not isinstance(x, ComplexParts | complex)


def _sum(sign: int, x: Any, y: Any, *, alpha: Any = 1) -> ComplexParts:
    x, y = _parts(x), _parts(y if alpha == 1 else _mul(y, alpha))
    combine = operator.add if sign > 0 else operator.sub
    return ComplexParts(combine(x.real, y.real), combine(x.imag, y.imag))


def _product(times: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    if _is_real(x):
        return times(x, y) if _is_real(y) else ComplexParts(times(x, y.real), times(x, y.imag))
    if _is_real(y):
        return ComplexParts(times(x.real, y), times(x.imag, y))
    real = times(x.real, y.real) - times(x.imag, y.imag)
    return ComplexParts(real, times(x.real, y.imag) + times(x.imag, y.real))


_mul = partial(_product, operator.mul)


def _scaled(x: ComplexParts) -> tuple[ComplexParts, Tensor]:
    """Over its larger part, so that no square leaves float32's range; and that part."""
    peak = torch.maximum(x.real.abs(), x.imag.abs())
    peak = torch.where((peak == 0) | peak.isinf(), 1, peak)
    return ComplexParts(x.real / peak, x.imag / peak), peak


def _abs(x: ComplexParts) -> Tensor:
    unit, peak = _scaled(x)
    return (unit.real * unit.real + unit.imag * unit.imag).sqrt() * peak


def _div(x: Any, y: Any) -> ComplexParts:
    if _is_real(y):
        return ComplexParts(x.real / y, x.imag / y)
    if isinstance(y, complex):
        return _parts(_mul(x, 1 / y))
    unit, peak = _scaled(y)
    length = (unit.real * unit.real + unit.imag * unit.imag) * peak
    return _div(_mul(x, _conj(unit)), length)


def _conj(x: ComplexParts) -> ComplexParts:
    return ComplexParts(x.real, -x.imag)


def _angle(x: ComplexParts) -> Tensor:
    return torch.atan2(x.imag, x.real)


def _polar(length: Tensor, angle: Tensor) -> ComplexParts:
    return ComplexParts(length * angle.cos(), length * angle.sin())


def _pow(x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent == 0:
        return NotImplemented
    if exponent not in range(1, _LARGEST_POWER + 1):
        return _polar(_abs(x) ** exponent, _angle(x) * exponent)
    half = x if exponent == 1 else _pow(_mul(x, x), exponent // 2)
    return _mul(half, x) if exponent % 2 and exponent > 1 else half


def _equal(x: Any, y: Any) -> Tensor:
    x, y = _parts(x), _parts(y)
    return (x.real == y.real) & (x.imag == y.imag)


def _linear(op: Any, positions: tuple[int, ...], *args: Any, **kwargs: Any) -> ComplexParts:
    """The rule for an operator that only moves or adds up its arguments at these positions."""
    if kwargs.get("dtype"):
        kwargs = kwargs | {"dtype": kwargs["dtype"].to_real()}

    def pick(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [pick(name, item) for item in value]
        return getattr(_parts(value), name)

    def side(name: str) -> Tensor:
        return op(*(pick(name, a) if at in positions else a for at, a in enumerate(args)), **kwargs)

    return ComplexParts(side("real"), side("imag"))


def _cast(x: Any, *, dtype: Any = None, **_layout: Any) -> Any:
    return (x.real != 0) | (x.imag != 0) if dtype == torch.bool else _parts(x)


def _fourier(x: ComplexParts, dims: list[int], normalization: int, forward: bool) -> ComplexParts:
    """Normalisations 0, 1 and 2 divide by nothing, by the root of the length, and by the length."""
    for dim in dims:
        last = (part.movedim(dim, -1) for part in (x.real, x.imag))
        real, imaginary = own_operators.FFT(*last, not forward, normalization / 2)
        x = ComplexParts(real.movedim(-1, dim), imaginary.movedim(-1, dim))
    return x


def _of_real(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> ComplexParts:
    first = _fourier(_parts(x), dims[-1:], normalization, True)
    if onesided:
        half = x.shape[dims[-1]] // 2 + 1
        first = ComplexParts(*(part.narrow(dims[-1], 0, half) for part in (first.real, first.imag)))
    return _fourier(first, dims[:-1], normalization, True)


def _to_real(x: ComplexParts, dims: list[int], normalization: int, size: int) -> Tensor:
    """The half that is left out mirrors the other, and so counts that one twice."""
    x, dim = _fourier(x, dims[:-1], normalization, False), dims[-1]
    at = torch.arange(size // 2 + 1)
    times = torch.where((at == 0) | (2 * at == size), 1.0, 2.0)

    def whole(part: Tensor) -> Tensor:
        half = part.movedim(dim, -1)[..., : size // 2 + 1] * times.to(part.dtype)
        return aten.constant_pad_nd(half, [0, size - size // 2 - 1])

    return _fourier(
        ComplexParts(whole(x.real), whole(x.imag)), [-1], normalization, False
    ).real.movedim(-1, dim)


FOURIER = {
    aten._fft_c2c.default: _fourier,
    aten._fft_r2c.default: _of_real,
    aten._fft_c2r.default: _to_real,
}

_LINEAR = {
    (0,): """alias cat clone cumsum diagonal expand flip gather index.Tensor index_select mean
        mean.dim neg permute repeat select.int slice.Tensor squeeze.dim squeeze.dims
        sum.dim_IntList unfold unsqueeze scalar_tensor""",
    (0, 1): "copy full_like select_scatter slice_scatter",
    (0, 2): "constant_pad_nd index_put",
    (1,): "full",
    (1, 2): "where.self",
}


def _overload(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


RULES: dict[Any, Callable[..., Any]] = {
    **FOURIER,
    **{
        _overload(name): partial(_linear, _overload(name), positions)
        for positions, names in _LINEAR.items()
        for name in names.split()
    },
    aten.view.default: partial(_linear, aten.reshape.default, (0,)),
    aten._to_copy.default: _cast,
    aten.view_as_complex.default: lambda x: ComplexParts(x[..., 0], x[..., 1]),
    aten.view_as_real.default: lambda x: torch.stack([x.real, x.imag], -1),
    aten.complex.default: ComplexParts,
    aten.polar.default: _polar,
    aten._conj.default: _conj,
    aten._conj_physical.default: _conj,
    aten.abs.default: _abs,
    aten.angle.default: _angle,
    aten.add.Tensor: partial(_sum, 1),
    aten.sub.Tensor: partial(_sum, -1),
    aten.mul.Tensor: _mul,
    aten.mul.Scalar: _mul,
    aten.div.Tensor: _div,
    aten.div.Scalar: _div,
    aten.reciprocal.default: partial(_div, 1),
    aten.mm.default: partial(_product, torch.mm),
    aten.bmm.default: partial(_product, torch.bmm),
    aten.exp.default: lambda x: _polar(x.real.exp(), x.imag),
    aten.log.default: lambda x: ComplexParts(_abs(x).log(), _angle(x)),
    aten.sqrt.default: partial(_pow, exponent=0.5),
    aten.pow.Tensor_Scalar: _pow,
    aten.eq.Tensor: _equal,
    aten.eq.Scalar: _equal,
}


def lower_complex(module: GraphModule, anywhere: bool) -> None:
    """Unless `anywhere`, it follows only what the graph makes of real tensors, and leaves FFTs."""
    graph = module.graph
    calls = [
        n
        for n in graph.nodes
        if n.target in RULES and any(map(_is_complex, (n, *n.all_input_nodes)))
    ]
    if not calls:
        return
    parts: dict[Node, tuple[Node, Node]] = {}
    with call_tracer(module) as trace:
        if trace is None:
            return  # The report then lists these calls as on the CPU.
        for node in calls:
            foreign = [n for n in node.all_input_nodes if _is_complex(n) and n not in parts]
            if not anywhere and (foreign or node.target in FOURIER):
                continue
            for source in foreign:
                pairs = insert_call(node, aten.view_as_real.default, source)
                real, imaginary = (
                    insert_call(node, aten.select.int, pairs, -1, at) for at in (0, 1)
                )
                parts[source] = real, imaginary
            result = _traced(node, parts, trace)
            if isinstance(result, Node):
                node.replace_all_uses_with(result)
            elif result:
                columns = [insert_call(node, aten.unsqueeze.default, part, -1) for part in result]
                pairs = insert_call(node, aten.cat.default, columns, -1)
                whole = insert_call(node, aten.view_as_complex.default, pairs)
                node.replace_all_uses_with(whole)
                parts[whole] = result[0], result[1]


def real_constant(placeholder: Node, tensor: torch.Tensor) -> torch.Tensor:
    """A complex weight as pairs, if it is only read as such. Its placeholder changes to match."""
    users = list(placeholder.users)
    if not users or any(user.target is not aten.view_as_real.default for user in users):
        return tensor
    placeholder.meta["val"] = nodes.example(users[0])
    for user in users:
        user.replace_all_uses_with(placeholder)
        user.graph.erase_node(user)
    return torch.view_as_real(tensor.detach().resolve_conj())


def _is_complex(node: Node) -> bool:
    return getattr(nodes.example(node), "dtype", None) in (torch.complex64, torch.complex128)


def _traced(node: Node, parts: dict[Node, tuple[Node, Node]], trace: Callable[..., Any]) -> Any:
    """Its real result or its two parts, as new nodes before it. None if its rule declines."""
    olds = node.all_input_nodes
    sources = [part for old in olds for part in parts.get(old, [old])]
    dtype = nodes.example(node).dtype

    def call(*values: Any) -> Any:
        left = iter(values)
        given = {
            old: ComplexParts(next(left), next(left)) if old in parts else next(left)
            for old in olds
        }
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        result = RULES[node.target](*args, **kwargs)
        if isinstance(result, ComplexParts):
            both = torch.broadcast_tensors(result.real, result.imag)
            return (
                [part.to(dtype.to_real()) for part in both]
                if dtype.is_complex
                else both[0].to(dtype)
            )
        return None if result is NotImplemented else result.to(dtype)

    template = trace(call, nodes.example(sources))
    made = dict(zip(template.graph.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        for piece in (piece for piece in template.graph.nodes if piece.op == "call_function"):
            made[piece] = node.graph.node_copy(piece, made.__getitem__)
            made[piece].meta = programs.meta_of_piece(node, piece)
    return map_arg(template.graph.output_node().args[0], made.__getitem__)
