import dataclasses
import math

import pytest

from serialization import ByteRange, FormatError
from serialization.vk.delegate_blob import read_delegate, write_delegate
from serialization.vk.graph import (
    NAMED_OFFSET,
    BoolList,
    DoubleList,
    IntList,
    OperatorCall,
    SymInt,
    ValueList,
    VkBytes,
    VkDataType,
    VkGraph,
    VkTensor,
)

FLOAT = VkDataType.FLOAT32
GRAPH = VkGraph(
    chain=[OperatorCall(7, "aten.add.Tensor", (0, 1, 5, 3)), OperatorCall(0, "é", ())],
    values=[
        VkTensor(FLOAT, (2, 3), storage_type=0, memory_layout=0, mem_obj_id=0),
        VkTensor(FLOAT, (), constant_id=0),
        VkTensor(VkDataType.BOOL, (3,), constant_id=1),
        VkTensor(VkDataType.FLOAT16, (2, 3), staging_datatype=FLOAT),
        *(None, -(2**63), 0, 1.0, -0.0, True, False, "", "tanh", SymInt(4)),
        *(IntList(()), IntList((2**40, -1)), DoubleList((0.5,)), BoolList((True, False))),
        ValueList((0, 4)),
    ],
    input_ids=[0],
    output_ids=[3, 3],
    constants=[VkBytes(NAMED_OFFSET, 4, "key"), VkBytes(16, 3)],
)
INLINE = bytes(range(19))


def round_trip(graph):
    return read_delegate(ByteRange.from_bytes(write_delegate(graph, INLINE)))


def test_every_kind_of_value_round_trips():
    graph = dataclasses.replace(GRAPH, values=[*GRAPH.values, -math.inf, math.nan])
    result, inline = round_trip(graph)
    # By text, which tells 1 from 1.0 and True, and 0.0 from -0.0.
    assert repr(result) == repr(graph)
    assert inline.read() == INLINE
    assert inline.offset % 16 == 0


def test_executorch_reads_our_graph():
    from executorch.backends.vulkan.serialization import vulkan_graph_serialize as stock

    theirs = stock.flatbuffer_to_vk_graph(
        stock.extract_vk_flatbuffer(write_delegate(GRAPH, INLINE))
    )
    assert [(c.node_id, c.name, tuple(c.args)) for c in theirs.chain] == [
        dataclasses.astuple(call) for call in GRAPH.chain
    ]
    first, constant = theirs.values[0].value, theirs.values[1].value
    assert (first.dims, first.constant_id, first.storage_type) == ([2, 3], -1, 0)
    assert (constant.dims, constant.constant_id, constant.mem_obj_id) == ([], 0, -1)
    assert theirs.values[15].value.items == [2**40, -1]
    assert (theirs.constants[0].offset, theirs.constants[0].named_key) == (NAMED_OFFSET, "key")


def plus(*values):
    return {"values": [*GRAPH.values, *values]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [99]}, "an input refers to item 99 of 19"),
        ({"output_ids": [19]}, "an output refers to item 19"),
        ({"chain": [OperatorCall(0, "x", (-1,))]}, "argument refers to item -1"),
        (plus(ValueList((40,))), "a list refers to item 40"),
        (plus(ValueList((19,))), "a list holds itself"),
        (plus(*(ValueList((18 + level,) * 300) for level in range(3))), "lists hold more than"),
        (plus(VkTensor(FLOAT, (1,), constant_id=2)), "constant tensor refers to item 2"),
        (plus(VkTensor(FLOAT, (2,), constant_id=0)), "needs 8 bytes but has 4"),
        (plus(VkTensor(FLOAT, (1,) * 17)), "rank 17; the limit is 16"),
        (plus(VkTensor(FLOAT, (0, 2**31, 2**31))), "past the limit"),
        (plus(VkTensor(VkDataType.UNSET, ())), "unknown element type"),
        ({"constants": [GRAPH.constants[0], VkBytes(17, 3)]}, "3 bytes at offset 17"),
    ],
)
def test_inconsistent_graphs_are_refused(change, message):
    with pytest.raises(FormatError, match=message):
        round_trip(dataclasses.replace(GRAPH, **change))


def test_a_graph_of_20_000_calls_round_trips():
    graph = VkGraph(
        chain=[OperatorCall(i, "aten.relu.default", (i, i + 1)) for i in range(20_000)],
        values=[VkTensor(FLOAT, (1, i)) for i in range(20_001)],
    )
    assert round_trip(graph)[0] == graph
