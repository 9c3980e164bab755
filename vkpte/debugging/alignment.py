"""Find, for each operation that a file remembers, the same one in a newly traced model.

The two traces differ when one has dynamic shapes, a wrapper, or another version of a library.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from serialization.debug_info import Operation

_Pairs = Iterator[tuple[Operation, Operation]]
_KEYS: tuple[Callable[[Operation], Hashable], ...] = (
    lambda op: (op.operator, op.source),
    lambda op: op.operator,
)


def without_prefix(module: str, prefix: str) -> str:
    return "" if f"{module}." == prefix else module.removeprefix(prefix)


def wrapper_prefix(stored: Sequence[Operation], traced: Sequence[Operation]) -> str:
    """What the file's module paths have in front, if a wrapper of the model was exported."""
    theirs, ours = {op.module for op in stored}, {op.module for op in traced}
    starts = {".".join(m.split(".")[:depth]) + "." for m in theirs if m for depth in (1, 2, 3)}

    def shared(prefix: str) -> int:
        return len({without_prefix(module, prefix) for module in theirs} & ours - {""})

    return max(["", *sorted(starts)], key=shared)


def align(
    stored: Sequence[Operation], traced: Sequence[Operation], prefix: str = ""
) -> dict[int, Operation]:
    """The traced operations, by the file's handles."""
    by_handle = {op.handle: op for op in traced}
    same = [(op, by_handle.get(op.handle)) for op in stored]
    if all(new and _identity(old, prefix) == _identity(new, "") for old, new in same):
        return {old.handle: by_handle[old.handle] for old in stored}

    theirs, ours = _by_module(stored, prefix), _by_module(traced, "")
    parents = {m.rpartition(".")[0] for module in ours for m in lineage(module)}
    found: dict[int, Operation] = {}
    for module in theirs.keys() & ours.keys():
        old, new = theirs[module], ours[module]
        if [op.operator for op in old] == [op.operator for op in new]:
            pairs = list(zip(old, new, strict=True))
        else:
            # Views come and go between traces, and one is easily taken for another.
            pairs = list(_matched(_computing(old), _computing(new), _KEYS))
            if module not in parents:
                # A layer's last operation gives its output, even if the earlier ones differ.
                pairs = [pair for pair in pairs if pair[1] is not new[-1]] + [(old[-1], new[-1])]
        found |= {a.handle: b for a, b in pairs}
    return found


def pieces_of(stored: Operation, piece: int, traced: Operation) -> Sequence[int]:
    """The pieces of `traced` that this piece of `stored` stands for. The last has its value."""
    if not 0 <= piece < len(stored.pieces) or not traced.pieces:
        return ()
    if stored.pieces == traced.pieces:
        return (piece,)
    name = stored.pieces[piece]
    if name.startswith("[") and stored.operator == traced.operator:
        # The piece picks one of the operation's several results.
        is_unique = stored.pieces.count(name) == traced.pieces.count(name) == 1
        if is_unique:
            return (traced.pieces.index(name),)
    # Two decompositions of one operation agree only at its end.
    if piece < len(stored.pieces) - 1:
        return ()
    return [at for at, name in enumerate(traced.pieces[:-1]) if name[0] != "["] + [
        len(traced.pieces) - 1
    ]


def _identity(op: Operation, prefix: str) -> tuple[str, str, str]:
    return without_prefix(op.module, prefix), op.operator, op.source


def lineage(module: str | None) -> list[str]:
    """The paths of the module and of each one around it, from the outermost."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def _by_module(operations: Sequence[Operation], prefix: str) -> dict[str, list[Operation]]:
    modules = defaultdict(list)
    for op in operations:
        if op.pieces:
            modules[without_prefix(op.module, prefix)].append(op)
    return modules


def _computing(operations: list[Operation]) -> list[Operation]:
    def only_moves(piece: str) -> bool:
        return "_copy." in piece or "clone" in piece or piece.startswith("[")

    return [op for op in operations if op.pieces == ["[0]"] or not all(map(only_moves, op.pieces))]


def _matched(
    old: list[Operation], new: list[Operation], keys: Sequence[Callable[[Operation], Hashable]]
) -> _Pairs:
    """Match by the first key, then what lies between its matches by the next."""
    if not keys:
        if len(old) == len(new) == 1:
            yield old[0], new[0]
        return
    matcher = SequenceMatcher(None, list(map(keys[0], old)), list(map(keys[0], new)), False)
    for tag, a, a_end, b, b_end in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(old[a:a_end], new[b:b_end], strict=True)
        elif tag == "replace":
            yield from _matched(old[a:a_end], new[b:b_end], keys[1:])
