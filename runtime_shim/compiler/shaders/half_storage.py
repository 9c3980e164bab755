"""Removes 16-bit storage from a pruned module that no longer uses it.

So one shader serves devices with that feature and without.
"""

from array import array

# From the SPIR-V specification.
_CAPABILITY, _TYPE_INT, _FUNCTION, _VARIABLE = 17, 21, 54, 59
_RUNTIME_ARRAY, _STRUCT, _POINTER = 29, 30, 32
_DECORATIONS = 71, 72
_STORAGE_BUFFER_16_BIT_ACCESS = 4433
_HEADER_WORDS = 5


def without_half_storage(code: bytes) -> bytes:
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
