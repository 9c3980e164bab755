"""What a .pte holds, as plain data. Needs no device, and reads no weight."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from runtime_shim.debugging import Footprint
from runtime_shim.debugging.calls import CallTable, delegate_graphs
from runtime_shim.host.interpreter import torch_operators
from runtime_shim.inputs import signature_of
from serialization import pte
from serialization.debug_info import debug_keys
from serialization.model import Model
from serialization.stock.verdict import StockVerdict
from serialization.vk.graph import (
    BoolList,
    DoubleList,
    IntList,
    SymInt,
    ValueList,
    VkGraph,
    VkTensor,
)
from vkpte.files.weight_files import weights_of


def summarise(
    model: Model,
    tables: Mapping[str, CallTable],
    footprints: Mapping[str, Footprint],
    verdict: StockVerdict,
    with_calls: bool,
) -> dict[str, Any]:
    return {
        "file": model.origin,
        "bytes": model.program.file.size,
        "methods": [
            _method(model, method, tables[name], footprints[name], with_calls)
            for name, method in model.program.methods.items()
        ],
        "weights": _weights(model, tables),
        "objects": [
            {
                "name": name,
                "kind": info.kind,
                "bytes": model.data[info.key].size if info.key in model.data else None,
            }
            for name, info in model.metadata.objects.items()
        ],
        "debug_info_bytes": sum(model.data[key].size for key in debug_keys(model)),
        "needs_executorch": model.foreign_backends(),
        "stock_runtime": dataclasses.asdict(verdict),
    }


def memory_record(footprint: Footprint) -> dict[str, Any]:
    return {
        "peak_device_bytes": footprint.peak,
        "weight_bytes": footprint.weights,
        "activation_bytes": footprint.activations,
        "state_bytes": footprint.state,
        "parameter_bytes": footprint.parameters,
        "unplanned": footprint.unplanned,
    }


def _weights(model: Model, tables: Mapping[str, CallTable]) -> dict[str, Any]:
    readers: dict[str, Counter[str]] = {}
    for name, method in model.program.methods.items():
        graphs = delegate_graphs(model, method)
        keys = [v.name for v in method.values if isinstance(v, pte.PteTensor) and v.external]
        for call in tables[name].calls:
            keys += _keys(graphs[call.delegate], call.reads)
        for key in keys:
            readers.setdefault(key, Counter())[name] += 1
    weights = weights_of(model)
    items = [
        {
            "names": weight.names,
            "key": weight.key,
            "type": f"{w.scalar_type.name}{list(w.sizes)}" if (w := weight.layout) else "",
            "bytes": weight.size,
            "methods": list(used := readers.get(weight.key, Counter())),
            "calls": used.total(),
            "shared": len(weight.names) > 1 or used.total() > 1,
        }
        for weight in weights
    ]
    return {
        "count": len(weights),
        "bytes": sum(weight.size for weight in weights),
        "files": list(dict.fromkeys(w.blob.origin for w in weights if w.blob)),
        "missing": [weight.key for weight in weights if not weight.blob],
        "inline_bytes": model.inline_bytes,
        "items": items,
    }


def _keys(graph: VkGraph, indices: list[int]) -> list[str]:
    tensors = (value for index in indices if isinstance(value := graph.values[index], VkTensor))
    return [graph.constants[t.constant_id].named_key for t in tensors if t.constant_id >= 0]


def _method(
    model: Model, method: pte.PteMethod, table: CallTable, footprint: Footprint, with_calls: bool
) -> dict[str, Any]:
    signature = signature_of(method, model.metadata.methods.get(method.name))
    graphs = delegate_graphs(model, method)
    modules: dict[int, list[str]] = {position: [] for position in graphs}
    for call in table.calls:
        modules[call.delegate] += [call.module] if call.module else []
    summary = {
        "name": method.name,
        "inputs": [dataclasses.asdict(s) | {"type": str(s)} for s in signature.inputs],
        "outputs": [dataclasses.asdict(s) | {"type": str(s)} for s in signature.outputs],
        "delegates": [delegate.backend for delegate in method.delegates],
        "partitions": [
            {
                "instruction": position,
                "calls": len(graph.chain),
                "inputs": len(graph.input_ids),
                "outputs": len(graph.output_ids),
                "weight_bytes": sum(constant.length for constant in set(graph.constants)),
                "first_module": next(iter(modules[position]), None),
                "last_module": next(reversed(modules[position]), None),
            }
            for position, graph in graphs.items()
        ],
        "gpu_operators": dict(Counter(call.operator for call in table.calls).most_common()),
        "cpu_operators": dict(Counter(call.operator for call in table.host_calls).most_common()),
        "needs_torch": torch_operators(method),
        "cpu_reasons": [
            dataclasses.asdict(item)
            for item in model.metadata.cpu_operators
            if item.method == method.name
        ],
        "predicted_memory": memory_record(footprint),
    }
    if with_calls:
        places = {
            key: f"  # {c.module} {c.source}" for key, c in table.by_place().items() if c.handles
        }
        summary["calls"] = [
            [
                f"{call.name}({', '.join(_value(graph, arg) for arg in call.args)})"
                + places.get((position, index), "")
                for index, call in enumerate(graph.chain)
            ]
            for position, graph in graphs.items()
        ]
    return summary


def _value(graph: VkGraph, index: int) -> str:
    value = graph.values[index]
    if isinstance(value, VkTensor):
        sigil = "%" if value.constant_id < 0 else "const%"
        return f"{sigil}{index}:{value.datatype.name.lower()}{list(value.dims)}"
    if isinstance(value, ValueList):
        return f"[{', '.join(_value(graph, item) for item in value.items)}]"
    if isinstance(value, IntList | DoubleList | BoolList):
        return str(list(value.items))
    return f"%{index}:size" if isinstance(value, SymInt) else repr(value)
