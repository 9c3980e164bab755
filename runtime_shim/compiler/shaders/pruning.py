"""Removes from a SPIR-V module the branches that its specialisation constants rule out.

Drivers do this too, but only after translating everything, and Mesa then keeps megabytes per
pipeline of what it threw away. One general shader with many cases stays cheap this way.
"""

import operator
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

Instruction = list[int]
"""An opcode, then its operands."""

# Opcodes and decorations, from the SPIR-V specification.
_TRUE, _FALSE, _CONSTANT = 41, 42, 43
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _SPEC_OP = 48, 49, 50, 52
_FUNCTION_END, _DECORATE, _SPEC_ID, _BINDING = 56, 71, 1, 33
_ON_RESULTS = 0, 42  # RelaxedPrecision and NoContraction, which go with their instruction.
_PHI, _LOOP_MERGE, _SELECTION_MERGE, _LABEL, _BRANCH, _IF, _SWITCH = range(245, 252)
_UNREACHABLE = 255
_ID_BOUND, _HEADER_WORDS, _LABEL_WORD = 3, 5, 2 << 16 | _LABEL
_MERGES = _LOOP_MERGE, _SELECTION_MERGE
# Conditions compare only small non-negative numbers, so signedness needs no care.
_FOLDS: dict[int, Callable[..., int]] = {
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, yes, no: yes if condition else no,
    170: operator.eq,
    171: operator.ne,
    173: operator.gt,
    175: operator.ge,
    177: operator.lt,
    179: operator.le,
    195: operator.rshift,
    199: operator.and_,
}
_OR, _AND, _SELECT = 166, 167, 169
_SMALL = 1 << 31
_LARGEST_LITERAL = 255


def prune(code: bytes, constants: Mapping[int, int], bindings: Sequence[int]) -> bytes:
    """For a module of one function, as `glslc -O` leaves it. The constants must still be passed.

    What the source declares at binding `n` moves to `bindings[n]`.
    """
    words = memoryview(code).cast("I")
    first = next(
        at for at in _positions(words, _HEADER_WORDS, len(words)) if words[at] == _LABEL_WORD
    )
    # From there on, no operand looks like a label: ids are smaller, and constants come before.
    assert words[_ID_BOUND] < _LABEL_WORD
    starts = np.flatnonzero(np.asarray(words[first:]) == _LABEL_WORD) + first
    preamble = _parse(words, _HEADER_WORDS, first)
    for instruction in preamble:
        if instruction[0] == _DECORATE and instruction[2] == _BINDING:
            instruction[3] = bindings[instruction[3]]
    known = _known_constants(preamble, constants)
    sources: dict[int, set[int]] = {words[first + 1]: set()}  # Each live block's predecessors.
    blocks: dict[int, list[Instruction]] = {}
    merges: set[int] = set()
    # Blocks follow their predecessors, but for back edges.
    for start, end in pairwise(chain(starts.data, [len(words) - 1])):
        if (label := words[start + 1]) in sources:
            block = _parse(words, start, end)
            _fold(block, sources[label], known)
            block = blocks[label] = _with_known_exit(block, known)
            merges.update(block[-2][1:2] if block[-2][0] in _MERGES else ())
            for target in _targets(block[-1]):
                sources.setdefault(target, set()).add(label)
        elif label in merges:
            blocks[label] = [[_LABEL, label], [_UNREACHABLE]]

    for block in reversed(blocks.values()):
        _unwrap_switch(block, blocks)
    kept = [
        _phi_from(i, sources[label]) if i[0] == _PHI else i
        for label, block in blocks.items()
        for i in block
    ]
    results = {i[2] for i in kept if len(i) > 2}
    preamble = [
        i for i in preamble if i[0] != _DECORATE or i[2] not in _ON_RESULTS or i[1] in results
    ]
    pruned = array("I", words[:_HEADER_WORDS])
    pruned[_ID_BOUND] = _renumber(kept, words[_ID_BOUND])
    for instruction in (*preamble, *kept, [_FUNCTION_END]):
        pruned.extend((len(instruction) << 16 | instruction[0], *instruction[1:]))
    return pruned.tobytes()


def _renumber(body: list[Instruction], bound: int) -> int:
    """Closes the gaps between the ids, since a driver allocates a table as long as their bound.

    build.py numbers ids in order of appearance, so those above the first label's occur only in the
    body. The body's literals are all small, so there a large operand is an id.
    """
    least = max(body[0][1], _LARGEST_LITERAL) + 1
    numbers: dict[int, int] = {}
    for instruction in body:
        for at in range(1, len(instruction)):
            if least <= instruction[at] < bound:
                instruction[at] = numbers.setdefault(instruction[at], least + len(numbers))
    return least + len(numbers)


def _positions(words: memoryview, at: int, end: int) -> Iterator[int]:
    while at < end:
        yield at
        at += words[at] >> 16


def _parse(words: memoryview, start: int, end: int) -> list[Instruction]:
    return [
        [words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]]
        for at in _positions(words, start, end)
    ]


def _known_constants(preamble: list[Instruction], given: Mapping[int, int]) -> dict[int, int]:
    spec_ids = {i[1]: i[3] for i in preamble if i[0] == _DECORATE and i[2] == _SPEC_ID}
    known: dict[int, int] = {}
    for instruction in preamble:
        opcode, *operands = instruction
        if opcode in (_TRUE, _FALSE, _SPEC_TRUE, _SPEC_FALSE, _CONSTANT, _SPEC_CONSTANT):
            default = operands[2] if len(operands) > 2 else opcode in (_TRUE, _SPEC_TRUE)
            value = given.get(spec_ids.get(operands[1], -1), default)
            if opcode == _SPEC_CONSTANT:  # Validation layers judge some types by the default.
                instruction[3] = value
            if 0 <= value < _SMALL and len(operands) <= 3:
                known[operands[1]] = value
        elif opcode == _SPEC_OP:
            _evaluate(operands[2], operands[1], operands[3:], known)
    return known


def _evaluate(opcode: int, result: int, operands: list[int], known: dict[int, int]) -> None:
    if opcode in _FOLDS and all(operand in known for operand in operands):
        known[result] = int(_FOLDS[opcode](*(known[operand] for operand in operands)))
    elif opcode in (_OR, _AND) and (opcode == _OR) in map(known.get, operands):
        known[result] = opcode == _OR  # One operand decides it.
    elif opcode == _SELECT and operands[0] in known:
        chosen = operands[1 if known[operands[0]] else 2]
        if chosen in known:
            known[result] = known[chosen]


def _fold(block: list[Instruction], sources: set[int], known: dict[int, int]) -> None:
    is_loop = block[-2][0] == _LOOP_MERGE
    for instruction in block:
        if instruction[0] in _FOLDS:
            _evaluate(instruction[0], instruction[2], instruction[3:], known)
        elif instruction[0] == _PHI and not is_loop:
            edges = zip(instruction[3::2], instruction[4::2], strict=True)
            values = {known.get(value) for value, source in edges if source in sources}
            if len(values) == 1 and (value := values.pop()) is not None:
                known[instruction[2]] = value


def _with_known_exit(block: list[Instruction], known: dict[int, int]) -> list[Instruction]:
    merge, last = block[-2:]
    if merge[0] != _SELECTION_MERGE or last[1] not in known:
        return block
    if last[0] == _IF:
        return [*block[:-2], [_BRANCH, last[2] if known[last[1]] else last[3]]]
    # A switch stays, with one way out, since nested blocks may break to its end.
    cases = dict(zip(last[3::2], last[4::2], strict=True))
    return [*block[:-1], [_SWITCH, last[1], cases.get(known[last[1]], last[2])]]


def _unwrap_switch(block: list[Instruction], blocks: Mapping[int, list[Instruction]]) -> None:
    """A switch with one way out, which leads straight to its end, becomes a plain branch."""
    if block[-1][0] != _SWITCH or len(block[-1]) > 3:
        return
    end, label = block[-2][1], block[-1][2]
    while label != end:
        merge, last = blocks[label][-2:]
        if last[0] != _BRANCH or merge[0] in _MERGES:
            return
        label = last[1]
    block[-2:] = [[_BRANCH, block[-1][2]]]


def _targets(last: Instruction) -> list[int]:
    return {_BRANCH: last[1:2], _IF: last[2:4], _SWITCH: last[2::2]}.get(last[0], [])


def _phi_from(phi: Instruction, sources: set[int]) -> Instruction:
    edges = zip(phi[3::2], phi[4::2], strict=True)
    return phi[:3] + [word for edge in edges if edge[1] in sources for word in edge]


# From the SPIR-V specification.
_CAPABILITY, _TYPE_INT, _FUNCTION, _VARIABLE = 17, 21, 54, 59
_RUNTIME_ARRAY, _STRUCT, _POINTER = 29, 30, 32
_DECORATIONS = 71, 72
_STORAGE_BUFFER_16_BIT_ACCESS = 4433


def without_half_storage(code: bytes) -> bytes:
    """For a pruned module that no longer uses 16-bit storage, which a device may lack."""
    words, at = array("I", code), _HEADER_WORDS
    declarations = []
    narrow: set[int] = set()  # The 16-bit integer type, and all that is made from it.
    while (opcode := words[at] & 0xFFFF) != _FUNCTION:
        instruction = words[at : at + (words[at] >> 16)]
        at += len(instruction)
        if (opcode == _TYPE_INT and instruction[2] == 16) or (
            opcode in (_RUNTIME_ARRAY, _STRUCT, _POINTER) and instruction[-1] in narrow
        ):
            narrow.add(instruction[1])
        elif opcode == _VARIABLE and instruction[1] in narrow:
            narrow.add(instruction[2])
        elif opcode != _CAPABILITY or instruction[1] != _STORAGE_BUFFER_16_BIT_ACCESS:
            declarations.append(instruction)
    kept = [i for i in declarations if i[0] & 0xFFFF not in _DECORATIONS or i[1] not in narrow]
    return b"".join([words[:_HEADER_WORDS], *kept, words[at:]])
