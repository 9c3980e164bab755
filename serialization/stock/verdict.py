"""Whether ExecuTorch's C++ runtime can run a file, and which calls stop it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from serialization import pte
from serialization.dtypes import ScalarType
from serialization.io.byte_range import ByteRange
from serialization.stock.calls import GUARDED, Fault, judge, operands
from serialization.stock.operators import CPU_KERNELS, REVISION
from serialization.vk.delegate_blob import BACKEND_ID, EMBEDDED_BACKEND_ID, read_delegate
from serialization.vk.graph import VkGraph
from serialization.vk.operator_names import canonical_name

_SHOWN = 4


@dataclass(frozen=True)
class StockCalls:
    """The calls to one operator, in one method, that share a reason."""

    operator: str
    reason: str
    method: str
    count: int


@dataclass(frozen=True)
class StockVerdict:
    runs: bool
    stops: tuple[StockCalls, ...]
    """The calls that the runtime refuses, or computes wrongly."""
    differences: tuple[StockCalls, ...]
    """The calls that run, but differ from PyTorch in precision or on unusual values."""

    def lines(self, everything: bool = True) -> list[str]:
        lines = [f"ExecuTorch's C++ runtime ({REVISION}) {'can' if self.runs else 'cannot'} run it"]
        listed = [("stops", calls) for calls in self.stops]
        listed += [("differs", calls) for calls in self.differences]
        shown = listed if everything else listed[:_SHOWN]
        for kind, calls in shown:
            count = f" x{calls.count}" if calls.count > 1 else ""
            lines.append(f"  {kind}: {calls.operator}{count} in {calls.method}: {calls.reason}")
        if len(shown) < len(listed):
            lines.append(f"  and {len(listed) - len(shown)} more, which `vkpte inspect` lists")
        return lines


def stock_verdict(methods: Iterable[pte.PteMethod]) -> StockVerdict:
    """Other backends' delegates, and the dtypes that each CPU kernel takes, are not judged."""
    counts = Counter(
        (operator, fault, method.name) for method in methods for operator, fault in _faults(method)
    )
    found: dict[bool, list[StockCalls]] = {True: [], False: []}
    for (operator, fault, method), count in counts.items():
        found[fault.stops].append(StockCalls(operator, fault.reason, method, count))
    return StockVerdict(not found[True], tuple(found[True]), tuple(found[False]))


def _faults(method: pte.PteMethod) -> Iterator[tuple[str, Fault]]:
    calls: dict[ByteRange, list[list[pte.Value]]] = defaultdict(list)
    for step in method.instructions:
        if isinstance(step, pte.KernelCall) and (reason := _kernel_fault(method, step)):
            yield method.operators[step.operator], Fault(reason)
        if isinstance(step, pte.DelegateCall):
            delegate = method.delegates[step.delegate]
            if delegate.backend == EMBEDDED_BACKEND_ID:
                yield delegate.backend, Fault("the file is compiled for libvkpte_executorch")
            if delegate.backend == BACKEND_ID:
                calls[delegate.blob].append([method.values[index] for index in step.args])
    for blob, arguments in calls.items():
        graph = read_delegate(blob)[0]
        values = [value for call in arguments for value in call]
        tensors = [value for value in values if isinstance(value, pte.PteTensor)]
        if any(len(call) != len(graph.input_ids) + len(graph.output_ids) for call in arguments):
            yield BACKEND_ID, Fault("its call and its graph differ in their number of arguments")
        if any(tensor.layout.scalar_type == ScalarType.bfloat16 for tensor in tensors):
            yield BACKEND_ID, Fault("it takes and gives no bfloat16")
        resized = len(tensors) < len(values) or any(tensor.dynamic for tensor in tensors)
        yield from _graph_faults(graph, resized)


def _kernel_fault(method: pte.PteMethod, call: pte.KernelCall) -> str | None:
    name = method.operators[call.operator]
    if name not in CPU_KERNELS:
        return "the runtime has no such CPU kernel"
    result = method.values[call.args[-1]] if call.args else None
    if not isinstance(result, pte.PteTensor):
        return None
    if name == "aten::convolution.out" and len(result.layout.sizes) > 4:
        return "its CPU kernel takes one or two spatial axes"
    if name.startswith("aten::remainder.") and result.layout.scalar_type.name.startswith("int"):
        return "its CPU kernel gives an integer remainder the sign of the dividend"
    if name == "aten::nonzero.out" and result.layout.dim_order == (1, 0):
        return "its CPU kernel writes rows, and the file declares columns"
    if name == "aten::_fft_r2c.out" and any(method.values[i] is False for i in call.args[3:4]):
        return "its CPU kernel gives only one side of a spectrum"
    if name == "dim_order_ops::_to_dim_order_copy.out" and _mixes_kinds(method, call.args):
        return "its CPU kernel converts complex numbers only to and from floats"
    if name == "aten::constant_pad_nd.out" and _has_negative(method, call.args[1:2]):
        return "its CPU kernel takes no negative padding"
    return None


def _mixes_kinds(method: pte.PteMethod, args: Iterable[int]) -> bool:
    """Whether there are both complex tensors and whole numbers."""
    tensors = [value for index in args if isinstance(value := method.values[index], pte.PteTensor)]
    names = " ".join(tensor.layout.scalar_type.name for tensor in tensors)
    return "complex" in names and ("int" in names or "bool" in names)


def _has_negative(method: pte.PteMethod, args: Iterable[int]) -> bool:
    lists = [value for index in args if isinstance(value := method.values[index], pte.References)]
    items = (method.values[index] for each in lists for index in each.items)
    return any(isinstance(item, int) and item < 0 for item in items)


def _graph_faults(graph: VkGraph, resized: bool) -> Iterator[tuple[str, Fault]]:
    for call in graph.chain:
        name = canonical_name(call.name)
        fault = judge(name, operands(graph, call), resized)
        if name != call.name:
            # The prefix stops the runtime. The fault, if any, explains why export added the prefix.
            yield call.name, Fault(fault.reason if fault else "only vkpte's runtime has this form")
        elif fault and (fault.stops or graph.values[-1] != GUARDED):
            yield call.name, fault
