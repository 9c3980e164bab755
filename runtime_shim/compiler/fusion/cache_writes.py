"""Joins a layer's two cache writes and its rotary embeddings in one launch."""

from itertools import pairwise

from runtime_shim.compiler.encoder import MAX_AXES
from runtime_shim.compiler.fusion.launch_list import LaunchList
from runtime_shim.compiler.kernels.gather import Scatter
from runtime_shim.compiler.kernels.rotary import CacheWrite, Rotary
from runtime_shim.compiler.launch import Launch, Share
from runtime_shim.compiler.tensor import Tensor


def join_cache_writes(launches: LaunchList) -> None:
    scatters, joined = list(launches.of_kind(Scatter)), -1
    rotaries = dict(launches.of_kind(Rotary))
    for (first, keys), (second, values) in pairwise(scatters):
        if first != joined and _are_twins(keys, values) and launches.can_wait(first, second):
            joined = second if _join(launches, first, second, rotaries) else joined


def _are_twins(keys: Scatter, values: Scatter) -> bool:
    """Whether they write whole rows of floats at the same places of two caches."""
    one, other = keys.operands, values.operands
    return (
        keys.places == values.places
        and one["offset"] == other["offset"]
        and one["window"].storage.size == other["window"].storage.size
        and one["window"].dtype.is_float
        and other["window"].dtype.is_float
        and ("old" in one) == ("old" in other)
        and 0 < 2 * keys.places.rank <= MAX_AXES
        and (keys.places.strides[-1], one["offset"].strides[-1]) == (1, 0)
    )


def _join(launches: LaunchList, first: int, second: int, rotaries: dict[int, Rotary]) -> bool:
    keys, values = launches[first], launches[second]
    assert isinstance(keys, Scatter)
    key, value = keys.operands["value"], values.operands["value"]
    operands = {"key": key, "value": value, "offset": keys.operands["offset"]}
    for name, scatter in ("keys", keys), ("values", values):
        window = scatter.operands["window"]
        operands[name] = window.view([window.storage.size], [1], -window.offset)
        if "old" in scatter.operands:
            operands[f"old_{name}"] = scatter.operands["old"]
    parts: dict[int, Launch] = {first: keys, second: values}

    query: Rotary | None = None
    at = launches.private_producer(key.storage, first)
    if (
        at is not None
        and at in rotaries
        and _can_turn(rotaries[at], key)
        and launches.can_wait(at, second, first)
    ):
        parts[at] = rotary = rotaries[at]
        operands |= {"key": rotary.operands["x"]} | _tables(rotary)
        for other in range(max(at - 2, 0), at + 3):
            candidate = rotaries.get(other)
            if other == at or not candidate or not _shares_tables(candidate, rotary):
                continue
            # Its result must not be the value that is written.
            if candidate.operands["result"].storage is not value.storage and launches.can_wait(
                other, second
            ):
                parts[other] = query = candidate
                operands |= {"query": query.operands["x"], "rotated": query.operands["result"]}
                break

    launch = CacheWrite(
        operands=operands,
        places=keys.places,
        value_call=values.calls[0],
        query_call=query.calls[0] if query else 0,
        query_table=query.operands["cosine"] if query else None,
        calls=tuple(
            call for at in (first, *sorted(parts.keys() - {first})) for call in parts[at].calls
        ),
        checks_halves=any(part.checks_halves for part in parts.values()),
        shares=tuple(
            Share(parts[at].calls, next(iter(parts[at].operands.values())).count)
            for at in sorted(parts)
        ),
    )
    key = operands["key"]
    if key.strides[-1] != 1 or not key.strided_as(value.strides):
        return False
    if not all(map(launches.planner.fits, operands.values())):
        return False
    if not launches.fits_bindings(launch, launch.checks_halves):
        return False
    for position in parts:
        launches.replace(position, launch if position == second else None)
        rotaries.pop(position, None)
    return True


def _tables(rotary: Rotary) -> dict[str, Tensor]:
    return {name: rotary.operands[name] for name in ("cosine", "sine")}


def _has_plain_rows(rotary: Rotary) -> bool:
    cosine, sine = _tables(rotary).values()
    rows = all(tensor.strides[-1] == 1 for tensor in rotary.operands.values())
    return rows and cosine.strided_as(sine.strides) and 2 * cosine.rank <= MAX_AXES


def _can_turn(rotary: Rotary, key: Tensor) -> bool:
    return rotary.operands["result"] == key and _has_plain_rows(rotary)


def _shares_tables(query: Rotary, key: Rotary) -> bool:
    pairs = zip(_tables(query).values(), _tables(key).values(), strict=True)
    same = all(
        (a.storage, a.span(), a.offset, a.shape[-1]) == (b.storage, b.span(), b.offset, b.shape[-1])
        for a, b in pairs
    )
    return same and _has_plain_rows(query)
