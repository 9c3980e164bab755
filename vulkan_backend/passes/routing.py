"""Turn a product with matrices picked by an index into one that reads them where they lie.

This is how a mixture of experts is traced. The pick would copy a whole matrix for each token.
"""

from collections.abc import Mapping

import torch

from serialization.operator_table import Trait, family, has_trait
from serialization.vk.operator_names import ROUTED_LINEAR
from vulkan_backend.ir.graph import IrCall, IrGraph, IrTensor, Value, derived, is_constant

Producers = Mapping[Value, IrCall]


def route_products(graph: IrGraph) -> None:
    producers = graph.producers()
    stacked: dict[tuple[IrTensor, bool], IrTensor] = {}
    for call in graph.calls:
        if call.name != "aten.bmm.default" or not call.output.dtype.is_floating_point:
            continue
        for matrices, vectors, axis in ("self", "mat2", 2), ("mat2", "self", 1):
            found = _picked(call.args[matrices], producers)
            if found is None or call.output.shape[axis] != 1:
                continue
            experts, routes, swapped = found
            key = experts, swapped != (matrices == "mat2")
            weight = stacked.get(key) or stacked.setdefault(key, _stacked(*key))
            call.name, call.evaluate = ROUTED_LINEAR, None
            call.args = {"input": call.args[vectors], "weight": weight, "routes": routes}
            call.args |= {"experts": experts.shape[0], "scales": None, "group_size": 0}
            break


def routers(graph: IrGraph) -> set[IrTensor]:
    """The weights of the layers that choose experts."""
    producers, found, seen = graph.producers(), set[IrTensor](), set[Value]()
    waiting = [call.args["routes"] for call in graph.calls if call.name == ROUTED_LINEAR]
    while waiting:
        if (value := waiting.pop()) in seen or (call := producers.get(value)) is None:
            continue
        seen.add(value)
        if call.name == "aten.linear.default":
            found.add(call.args["weight"])
        elif family(call.name):
            waiting += [source for source in call.inputs() if isinstance(source, IrTensor)]
    return found


def _picked(value: IrTensor, producers: Producers) -> tuple[IrTensor, IrTensor, bool] | None:
    """The constant [experts, _, _], the index, and whether the matrices are then transposed."""
    routes, swapped = None, False
    while not is_constant(value):
        if (call := producers.get(value)) is None or len(value.shape) != 3:
            return None
        source = call.args.get("self")
        if call.name == "aten.index.Tensor" and routes is None and len(call.args["indices"]) == 1:
            routes = call.args["indices"][0]
        elif call.name == "aten.permute_copy.default" and call.args["dims"][0] % 3 == 0:
            swapped ^= call.args["dims"][1] % 3 == 2
        elif not (has_trait(call.name, Trait.CAST) and value.dtype == torch.float32):
            return None
        assert isinstance(source, IrTensor)
        value = source
    suits = routes and len(routes.shape) == 1 and len(value.shape) == 3 and value.numel
    return (value, routes, swapped) if routes and suits and value.dtype.is_floating_point else None


def _stacked(experts: IrTensor, swapped: bool) -> IrTensor:
    count, columns, depth = experts.shape
    shape = (count * depth, columns) if swapped else (count * columns, depth)
    return derived(
        lambda w: (w.mT if swapped else w).reshape(shape), experts, dtype=experts.dtype, shape=shape
    )
