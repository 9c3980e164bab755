"""What a language model's decoder adds: rotary embedding, and attention over a cache."""

from runtime_shim.kernels.attend import attend
from runtime_shim.kernels.elementwise import compute, copy_of
from runtime_shim.kernels.rotary import Rotary
from runtime_shim.operators.attention import attention
from runtime_shim.operators.registry import operator
from runtime_shim.planning.planner import Planner
from runtime_shim.tensor import BOOL, Tensor, iota

_MAX_DEPTH = 256  # A thread holds a whole head in registers.


@operator("cached_attention.default")
def cached_attention(
    planner: Planner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    scale: float | None,
) -> Tensor:
    """[batch, heads, length, depth]. Query i sees the keys up to positions[i]."""
    batch, heads, length, depth = query.shape
    key_heads, keys = key.shape[1:3]
    one_head = key.narrow(0, 0, 1).narrow(1, 0, 1) if key.count else None
    if key.shape != value.shape or depth > _MAX_DEPTH or not (one_head and planner.fits(one_head)):
        visible = compute(planner, "le", BOOL, iota(keys), positions.unsqueeze(-1))
        return attention(planner, query, key, value, visible, scale)
    if key.strides[-1] != 1 or not key.strided_as(value.strides):
        key, value = copy_of(planner, key), copy_of(planner, value)
    result = planner.empty(query.shape, planner.dtype, (0, 2, 1, 3))
    rows = batch, key_heads, heads // key_heads, length
    key, value = (t.unsqueeze(2).unsqueeze(2).expand((*rows, keys, depth)) for t in (key, value))
    grouped, query = (t.unflatten(1, *rows[1:3]) for t in (result, query))
    factor = depth**-0.5 if scale is None else scale
    attend(planner, grouped, query, key, value, positions.expand(rows), factor)
    return result


@operator("rotary.default")
def rotary(planner: Planner, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + rotate_half(x) * sin."""
    result = planner.empty(x.shape, planner.dtype, x.order)
    tables = {"cosine": cos.expand(x.shape), "sine": sin.expand(x.shape)}
    planner.record(Rotary(operands={"result": result, "x": x, **tables}, **planner.origin))
    return result
