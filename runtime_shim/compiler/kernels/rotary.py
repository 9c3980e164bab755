"""The rotary embedding, and the launch that joins it to the writing of a decoder's caches."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime_shim.compiler.kernels.elementwise import Map
from runtime_shim.compiler.launch import Earlier, Launch, Link
from runtime_shim.compiler.planner import Planner
from runtime_shim.compiler.tensor import F32, Tensor, iota, merged_axes


def rotation(
    planner: Planner, result: Tensor, x: Tensor, cos: Tensor, sin: Tensor, pair_axis: int
) -> Map:
    """`pair_axis`, counted from the end, has size two. A pair (a, b) turns towards (-b, a)."""
    signs = iota(2, -1, 2).with_trailing(-1 - pair_axis)
    cos, sin, signs = (t.expand(x.shape) for t in (cos, sin, signs))
    call = planner.call.calls[0]
    chain = (
        Link("product", (x.flip(x.axis(pair_axis)), sin, signs), False, F32, call),
        Link("fma", (x, cos, Earlier(0)), False, F32, call),
    )
    return Map.of(result, chain, **planner.origin)


@dataclass(kw_only=True, eq=False)
class Rotary(Launch):
    """result = x * cosine + rotate_half(x) * sine, with operands of one shape."""

    def split(self, planner: Planner) -> None:
        tensors = (self.operands[name] for name in ("result", "x", "cosine", "sine"))
        result, x, cos, sin = (t.unflatten(-1, 2, t.shape[-1] // 2) for t in tensors)
        rotation(planner, result, x, cos, sin, -2).split(planner)


@dataclass(kw_only=True, eq=False)
class CacheWrite(Launch):
    """See cache_write.comp. Every operand must fit one binding."""

    places: Tensor
    value_call: int
    query_call: int
    query_table: Tensor | None
    """The cosines as the queries see them; `operands` has them as the keys do."""

    @property
    def outputs(self) -> Sequence[str]:
        return "keys", "values", "old_keys", "old_values", "rotated"

    def split(self, planner: Planner) -> None:
        operands, key = self.operands, self.operands["key"]
        walked = key, operands.get("cosine", key), self.places, operands["offset"]
        axes = merged_axes(key.shape[:-1], [t.strides[:-1] for t in walked])
        count, query_axes = key.count, []
        if self.query_table:
            query = operands["query"]
            strides = [t.strides[:-1] for t in (query, self.query_table, operands["rotated"])]
            count, query_axes = count + query.count, merged_axes(query.shape[:-1], strides)
        planner.launch(
            "cache_write",
            count,
            [*axes, *query_axes],
            operands,
            shares=self.shares,
            count=count,
            key_count=key.count,
            first_place=self.places.offset,
            cache_size=operands["keys"].count,
            value_call=self.value_call,
            query_call=self.query_call,
            RANK=len(axes),
            QUERY_RANK=len(query_axes),
            DEPTH=key.shape[-1],
            ROTATES="cosine" in operands,
        )
