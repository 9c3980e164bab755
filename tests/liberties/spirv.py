"""Just enough of a SPIR-V editor to replace an instruction with several others."""

from array import array
from collections.abc import Callable
from enum import IntEnum

import numpy as np

_HEADER_WORDS, _BOUND = 5, 3


class Op(IntEnum):
    """From the SPIR-V specification."""

    ExtInstImport, ExtInst, ExecutionMode = 11, 12, 16
    TypeBool, TypeInt, TypeFloat, TypeVector = 20, 21, 22, 23
    ConstantTrue, ConstantFalse, Constant, ConstantComposite = 41, 42, 43, 44
    Function, Load, AccessChain, Decorate = 54, 61, 65, 71
    CompositeConstruct, CompositeExtract, CompositeInsert, CopyObject = 80, 81, 82, 83
    ConvertFToU, Bitcast, FNegate = 109, 124, 127
    IAdd, FAdd, ISub, FSub, IMul, FMul, FDiv, UMod = 128, 129, 130, 131, 132, 133, 136, 137
    IsNan, IsInf, Select, ULessThan = 156, 157, 169, 176
    FOrdEqual, FOrdLessThan, FUnordGreaterThanEqual = 180, 184, 191
    BitwiseXor, BitwiseAnd = 198, 199


class Glsl(IntEnum):
    """The GLSL.std.450 instructions."""

    FAbs, Sin, Cos, Tanh, Pow, Exp, Log, Exp2, Log2 = 4, 13, 14, 21, 26, 27, 28, 29, 30
    Sqrt, InverseSqrt, FMin, Fma = 31, 32, 37, 50


class Module:
    """An instruction is a list: its opcode, then its operands."""

    def __init__(self, code: bytes) -> None:
        words, at, instructions = array("I", code), _HEADER_WORDS, []
        self._header = words[:_HEADER_WORDS]
        while at < len(words):
            instructions.append([words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]])
            at += words[at] >> 16
        first = next(at for at, i in enumerate(instructions) if i[0] == Op.Function)
        self.declarations, self.body = instructions[:first], instructions[first:]
        self._constants = {}
        self._glsl = self.declared(Op.ExtInstImport)[0][0]
        self.bool = self._type(Op.TypeBool)
        self.uint = self._type(Op.TypeInt, 32, 0)
        self.float = self._type(Op.TypeFloat, 32)
        self.vectors = {name: (kind, size) for name, kind, size in self.declared(Op.TypeVector)}

    def declared(self, opcode: Op) -> list[list[int]]:
        return [i[1:] for i in self.declarations if i[0] == opcode]

    def decorated(self, *decoration: int) -> set[int]:
        return {name for name, *rest in self.declared(Op.Decorate) if rest == list(decoration)}

    def constant(self, value: float) -> int:
        """A bool, an unsigned integer or a float."""
        if (key := (type(value), value)) not in self._constants:
            name = self._constants[key] = self._new_id()
            if isinstance(value, bool):
                instruction = [Op.ConstantTrue if value else Op.ConstantFalse, self.bool, name]
            elif isinstance(value, int):
                instruction = [Op.Constant, self.uint, name, value]
            else:
                instruction = [Op.Constant, self.float, name, int(np.float32(value).view("u4"))]
            self.declarations.append(instruction)
        return self._constants[key]

    def emit(self, op: Op | Glsl, kind: int, *operands: int) -> int:
        """Append an instruction to the body, and return its result."""
        if isinstance(op, Glsl):
            op, operands = Op.ExtInst, (self._glsl, op, *operands)
        self.body.append([op, kind, name := self._new_id(), *operands])
        return name

    def rewrite(self, replace: Callable[[int, int, int, list[int]], int | None]) -> None:
        """`replace(opcode, type, result, operands)` emits a new value, or returns None."""
        old, self.body = self.body, []
        for instruction in old:
            new = replace(*instruction[:3], instruction[3:]) if len(instruction) > 3 else None
            self.body.append(
                instruction if new is None else [Op.CopyObject, *instruction[1:3], new]
            )

    def tobytes(self) -> bytes:
        words = array("I", self._header)
        for opcode, *operands in (*self.declarations, *self.body):
            words.extend([len(operands) + 1 << 16 | opcode, *operands])
        return words.tobytes()

    def _new_id(self) -> int:
        self._header[_BOUND] += 1
        return self._header[_BOUND] - 1

    def _type(self, opcode: Op, *operands: int) -> int:
        for name, *rest in self.declared(opcode):
            if rest == list(operands):
                return name
        self.declarations.append([opcode, name := self._new_id(), *operands])
        return name
