"""Store each expert, and each block of a table's rows, under a key of its own.

A runtime that is short of memory can then read and check only those that are used.
"""

from collections.abc import Collection, Iterator

from serialization.operator_table import base_name
from serialization.rounding import round_up
from serialization.vk.operator_names import BFLOAT16_BITS, JOINED
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor

_LEAST_TABLE_BYTES = 4 << 20
_BLOCK_BYTES = 256 << 10
_MAX_BLOCKS = 512  # Under a budget, each is planned as a dispatch.
_ROW_STEP = 64  # Whole panels, at offsets that any device can bind.


def store_in_parts(graph: IrGraph, tables: Collection[str]) -> None:
    """`tables` names the weights that only embeddings read, in any method."""
    joined, calls = {}, []
    for weight, rows in dict(_divisible(graph, tables)).items():
        joined[weight] = weight.like()
        parts = IrTensor(weight.dtype, weight.shape, constant=weight.constant, part_rows=rows)
        calls.append(IrCall(JOINED, {"parts": parts}, [joined[weight]]))
    graph.substitute(joined)
    graph.calls = calls + graph.calls


def _divisible(graph: IrGraph, tables: Collection[str]) -> Iterator[tuple[IrTensor, int]]:
    """Each such weight, and how many rows a part has."""
    bits = {call.output: call.args["self"] for call in graph.calls if call.name == BFLOAT16_BITS}
    for call in graph.calls:
        kind, weight = base_name(call.name), call.args.get("weight")
        if not isinstance(weight, IrTensor):
            continue
        weight = bits.get(weight, weight)
        if len(weight.shape) != 2 or not weight.constant:
            continue
        rows, names = weight.shape[0], weight.constant.names
        is_table = kind.startswith("embedding") and names and set(names) <= set(tables)
        if kind.startswith("routed_linear"):
            yield weight, rows // call.args["experts"]
        elif is_table and weight.nbytes >= _LEAST_TABLE_BYTES:
            blocks = min(weight.nbytes // _BLOCK_BYTES, _MAX_BLOCKS)
            yield weight, round_up(-(-rows // blocks), _ROW_STEP)
