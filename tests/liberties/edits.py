"""Edits that do to a shader what Vulkan lets a driver do, and what lavapipe does not.

The errors are those of the specification's "Precision of Individual Operations", for float32.
"""

import operator
from functools import partial

import numpy as np

from tests.liberties.spirv import Glsl, Module, Op

_BUILT_IN, _NO_CONTRACTION, _LOCAL_SIZE = 11, 42, 17
_WORKGROUP_SIZE, _LOCAL_ID, _LOCAL_INDEX, _SUBGROUP_SIZE = 25, 27, 29, 36
# Each has an ordered and then an unordered opcode, from OpFOrdEqual on.
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.gt, operator.le, operator.ge


def edited(code: bytes, subgroup_size_is_promised: bool) -> bytes:
    module = Module(code)
    for edit in (reassociate, loosen, assume_finite, shuffle_local_ids):
        edit(module)
    if not subgroup_size_is_promised:
        overstate_subgroup_size(module)
    return module.tobytes()


def reassociate(m: Module) -> None:
    """Where `precise` does not forbid it: (a + b) + c as a + (b + c), and fma as two steps.

    Like AMD's compiler, it first turns fma(a, b, fma(a, c, d)) into fma(a, b + c, d).
    """
    protected, sums, fmas = m.decorated(_NO_CONTRACTION), {}, {}
    negations = {i[2]: (i[0], i[3]) for i in m.body if i[0] == Op.FNegate}

    def replace(opcode: int, kind: int, result: int, operands: list[int]) -> int | None:
        if result in protected or m.vectors.get(kind, [kind])[0] != m.float:
            return None
        if opcode in (Op.FAdd, Op.FSub):
            sums[result] = opcode, *operands
            if operands[0] in sums:
                inner, a, b = sums[operands[0]]
                rest = m.emit(Op.FAdd if inner == opcode else Op.FSub, kind, b, operands[1])
                return m.emit(inner, kind, a, rest)
        elif opcode == Op.ExtInst and operands[1] == Glsl.Fma:
            a, b, c = operands[2:]
            if c in fmas and fmas[c][0] == negations.get(a, a):
                b, c = m.emit(Op.FAdd, kind, b, fmas[c][1]), fmas[c][2]
            fmas[result] = negations.get(a, a), b, c
            return m.emit(Op.FAdd, kind, m.emit(Op.FMul, kind, a, b), c)
        return None

    m.rewrite(replace)


def loosen(m: Module) -> None:
    """Divisions and transcendental functions are off by about as much as they may be."""

    def replace(opcode: int, kind: int, _result: int, operands: list[int]) -> int | None:
        if opcode == Op.FDiv:
            scalar = partial(_quotient, m)
        elif opcode == Op.ExtInst and operands[1] in _LOOSE:
            scalar, operands = partial(_LOOSE[operands[1]], m, Glsl(operands[1])), operands[2:]
        else:
            return None
        element, size = m.vectors.get(kind, (kind, 0))
        if element != m.float:
            return None
        if not size:
            return scalar(*operands)
        parts = [
            scalar(*(m.emit(Op.CompositeExtract, m.float, x, at) for x in operands))
            for at in range(size)
        ]
        return m.emit(Op.CompositeConstruct, kind, *parts)

    m.rewrite(replace)


def _coin(m: Module, x: int) -> int:
    """True for about half of all values, and always the same for one."""
    mixed = m.emit(Op.IMul, m.uint, m.emit(Op.Bitcast, m.uint, x), m.constant(0x9E3779B1))
    mixed = m.emit(Op.BitwiseXor, m.uint, mixed, m.emit(Op.Bitcast, m.uint, x))
    mixed = m.emit(Op.IMul, m.uint, mixed, m.constant(0x85EBCA6B))
    return m.emit(Op.ULessThan, m.bool, mixed, m.constant(1 << 31))


def _by_ulps(m: Module, y: int, ulps: int, x: int) -> int:
    """Up or down as `x` decides. Values at the ends of the range stay."""
    bits = m.emit(Op.Bitcast, m.uint, y)
    both = (m.emit(op, m.uint, bits, ulps) for op in (Op.IAdd, Op.ISub))
    moved = m.emit(Op.Select, m.uint, _coin(m, x), *both)
    size = m.emit(Op.BitwiseAnd, m.uint, bits, m.constant(0x7FFFFFFF))
    size = m.emit(Op.ISub, m.uint, size, m.constant(2 << 23))
    is_inside = m.emit(Op.ULessThan, m.bool, size, m.constant(252 << 23))
    return m.emit(Op.Bitcast, m.float, m.emit(Op.Select, m.uint, is_inside, moved, bits))


def _by_amount(m: Module, y: int, amount: float, x: int) -> int:
    shift = m.emit(Op.Select, m.float, _coin(m, x), m.constant(amount), m.constant(-amount))
    return m.emit(Op.FAdd, m.float, y, shift)


def _quotient(m: Module, a: int, b: int) -> int:
    """The two roundings take up to 1.5 of the 2.5 ULP."""
    product = m.emit(Op.FMul, m.float, a, m.emit(Op.FDiv, m.float, m.constant(1.0), b))
    return _by_ulps(m, product, m.constant(1), m.emit(Op.FAdd, m.float, a, b))


def _exponential(m: Module, function: Glsl, x: int) -> int:
    size = m.emit(Glsl.FMin, m.float, m.emit(Glsl.FAbs, m.float, x), m.constant(128.0))
    twice = m.emit(Op.ConvertFToU, m.uint, m.emit(Op.FAdd, m.float, size, size))
    ulps = m.emit(Op.IAdd, m.uint, twice, m.constant(3))
    return _by_ulps(m, m.emit(function, m.float, x), ulps, x)


def _logarithm(m: Module, function: Glsl, x: int) -> int:
    y = m.emit(function, m.float, x)
    distance = m.emit(Glsl.FAbs, m.float, m.emit(Op.FSub, m.float, x, m.constant(1.25)))
    is_near_one = m.emit(Op.FOrdLessThan, m.bool, distance, m.constant(0.75))
    near, far = _by_amount(m, y, 2.0**-21, x), _by_ulps(m, y, m.constant(3), x)
    return m.emit(Op.Select, m.float, is_near_one, near, far)


def _power(m: Module, _function: Glsl, x: int, y: int) -> int:
    return _exponential(m, Glsl.Exp2, m.emit(Op.FMul, m.float, y, _logarithm(m, Glsl.Log2, x)))


def _root(m: Module, function: Glsl, x: int) -> int:
    return _by_ulps(m, m.emit(function, m.float, x), m.constant(2), x)


def _wave(m: Module, function: Glsl, x: int) -> int:
    return _by_amount(m, m.emit(function, m.float, x), 2.0**-11, x)


def _tanh(m: Module, _function: Glsl, x: int) -> int:
    """As sinh over cosh, which is NaN once both overflow."""
    up, down = (_exponential(m, Glsl.Exp, t) for t in (x, m.emit(Op.FNegate, m.float, x)))
    return _quotient(m, *(m.emit(op, m.float, up, down) for op in (Op.FSub, Op.FAdd)))


_LOOSE = {
    **dict.fromkeys([Glsl.Exp, Glsl.Exp2], _exponential),
    **dict.fromkeys([Glsl.Log, Glsl.Log2], _logarithm),
    **dict.fromkeys([Glsl.Sqrt, Glsl.InverseSqrt], _root),
    **dict.fromkeys([Glsl.Sin, Glsl.Cos], _wave),
    Glsl.Pow: _power,
    Glsl.Tanh: _tanh,
}


def assume_finite(m: Module) -> None:
    """Like Metal's fast math: isnan(), isinf() and comparisons with infinity are constants."""
    floats = {c[1]: np.uint32(c[2]).view("f4") for c in m.declared(Op.Constant) if c[0] == m.float}
    infinite = {name: value for name, value in floats.items() if np.isinf(value)}
    for _, name, *parts in m.declared(Op.ConstantComposite):
        if len(values := {infinite.get(part) for part in parts}) == 1 and None not in values:
            infinite[name] = values.pop()

    def replace(opcode: int, kind: int, _result: int, operands: list[int]) -> int | None:
        if opcode in (Op.IsNan, Op.IsInf):
            answer = False
        elif Op.FOrdEqual <= opcode <= Op.FUnordGreaterThanEqual and infinite.keys() & operands:
            compare = _COMPARISONS[(opcode - Op.FOrdEqual) // 2]
            answer = bool(compare(*(infinite.get(name, 0) for name in operands)))
        else:
            return None
        if kind in m.vectors:
            return m.emit(Op.CompositeConstruct, kind, *[m.constant(answer)] * m.vectors[kind][1])
        return m.constant(answer)

    m.rewrite(replace)


def shuffle_local_ids(m: Module) -> None:
    """Neighbouring lanes of a subgroup get distant local ids."""
    vectors, scalars = m.decorated(_BUILT_IN, _LOCAL_ID), m.decorated(_BUILT_IN, _LOCAL_INDEX)
    zeros = {name for _, name, *value in m.declared(Op.Constant) if value == [0]}
    scalars |= {
        i[2] for i in m.body if i[0] == Op.AccessChain and i[3] in vectors and i[4] in zeros
    }

    def shuffled(x: int) -> int:
        if sizes := m.decorated(_BUILT_IN, _WORKGROUP_SIZE):
            width = m.emit(Op.CompositeExtract, m.uint, sizes.pop(), 0)
        else:
            (width,) = (
                m.constant(i[2]) for i in m.declared(Op.ExecutionMode) if i[1] == _LOCAL_SIZE
            )
        column = m.emit(Op.UMod, m.uint, x, width)
        other = m.emit(Op.UMod, m.uint, m.emit(Op.IMul, m.uint, x, m.constant(37)), width)
        return m.emit(Op.IAdd, m.uint, m.emit(Op.ISub, m.uint, x, column), other)

    def replace(opcode: int, kind: int, _result: int, operands: list[int]) -> int | None:
        if opcode != Op.Load or operands[0] not in vectors | scalars:
            return None
        loaded = m.emit(Op.Load, kind, *operands)
        if operands[0] in scalars:
            return shuffled(loaded)
        x = shuffled(m.emit(Op.CompositeExtract, m.uint, loaded, 0))
        return m.emit(Op.CompositeInsert, kind, x, loaded, 0)

    m.rewrite(replace)


def overstate_subgroup_size(m: Module) -> None:
    """Intel reports 32, and runs 8 or 16 lanes."""
    sizes = m.decorated(_BUILT_IN, _SUBGROUP_SIZE)
    m.rewrite(lambda op, _, __, x: m.constant(32) if op == Op.Load and x[0] in sizes else None)
