"""A small delegate graph with its inputs and its right answers, built without the exporter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from runtime_shim.compiler.compilation import Compilation, compile_graph
from runtime_shim.compiler.graph import Graph
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.compiler.tensor import BlobInfo
from runtime_shim.player.blob import Blob
from serialization.io.byte_range import ByteRange
from serialization.vk.graph import (
    IntList,
    OperatorCall,
    ValueList,
    VkBytes,
    VkDataType,
    VkGraph,
    VkTensor,
    VkValue,
)
from serialization.vk.operator_names import BFLOAT16_BITS

_POOL = 1_000_003  # Larger arrays repeat this many random numbers, which is far quicker.


@dataclass(frozen=True)
class Term:
    """A tensor of the graph. Only an input or a constant has an `array`."""

    index: int
    array: Any = None

    @property
    def exact(self) -> np.ndarray:
        return np.asarray(self.array, np.float64)


@dataclass(frozen=True)
class _Answer:
    compute: Callable[[], np.ndarray]
    tolerance: float


class Case:
    """Each seed gives other numbers, so that no kernel can pass on what an earlier one stored."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.inputs: list[np.ndarray] = []
        self.flops = 0
        self.nbytes = 0
        """The size of the inputs, the constants and the outputs."""
        self._source = VkGraph()
        self.blobs: dict[str, Blob] = {}
        self._answers: list[_Answer] = []

    def floats(self, *shape: int, dtype: DTypeLike = np.float32, scale: float = 1) -> np.ndarray:
        count = min(int(np.prod(shape)), _POOL)
        return np.resize((self.random.standard_normal(count) * scale).astype(dtype), shape)

    def integers(self, low: int, high: int, *shape: int, dtype: DTypeLike = np.int32) -> np.ndarray:
        count = min(int(np.prod(shape)), _POOL)
        return np.resize(self.random.integers(low, high, count).astype(dtype), shape)

    def input(self, array: np.ndarray) -> Term:
        index = self._add(_declared(array.shape, array.dtype))
        self._source.input_ids.append(index)
        self.inputs.append(array)
        self.nbytes += array.nbytes
        return Term(index, array)

    def constant(self, array: np.ndarray) -> Term:
        is_bfloat16 = array.dtype == ml_dtypes.bfloat16
        stored = array.view(np.float16) if is_bfloat16 else array
        self._source.constants.append(VkBytes(0, array.nbytes, key := str(len(self.blobs))))
        term = Term(self._add(_declared(array.shape, stored.dtype, len(self.blobs))), array)
        self.blobs[key] = Blob(ByteRange.from_bytes(stored.data), key, (), verify=False)
        self.nbytes += array.nbytes
        if is_bfloat16:
            return Term(self.call(BFLOAT16_BITS, term, shape=array.shape).index, array)
        return term

    def call(
        self, name: str, *args: object, shape: Sequence[int], dtype: DTypeLike = np.float32
    ) -> Term:
        """`args` are those of the operator's schema."""
        result = self._add(_declared(shape, dtype))
        self._record(name, args, result)
        return Term(result)

    def call_for_several(
        self, name: str, *args: object, results: Sequence[tuple[Sequence[int], DTypeLike]]
    ) -> list[Term]:
        indices = tuple(self._add(_declared(shape, dtype)) for shape, dtype in results)
        self._record(name, args, self._add(ValueList(indices)))
        return [Term(index) for index in indices]

    def write_back(self, term: Term, constant: Term) -> None:
        """This makes the constant a mutable buffer."""
        self._record("aten.clone.default", [term], constant.index)

    def expect(self, term: Term, answer: Callable[[], np.ndarray], exact: bool = False) -> None:
        """Make `term` an output. `answer` is called only if the output is judged."""
        value = self._source.values[term.index]
        assert isinstance(value, VkTensor)
        tolerance = {VkDataType.FLOAT32: 2e-5, VkDataType.FLOAT16: 4e-3}.get(value.datatype, 0)
        self._source.output_ids.append(term.index)
        self._answers.append(_Answer(answer, 0 if exact else tolerance))
        self.nbytes += int(np.prod(value.dims)) * (2 if value.datatype == VkDataType.FLOAT16 else 4)

    def compile(self, profile: DeviceProfile) -> Compilation:
        def blob_of(constant: VkBytes) -> BlobInfo:
            return BlobInfo((constant.named_key,), constant.length, "a constant")

        graph = Graph(self._source, "a check", blob_of, {})
        return compile_graph(graph, profile, graph.sizes_of(self.inputs))

    def fault(self, outputs: Sequence[Any], rounding: float = 0) -> str:
        """What is wrong with the outputs, or nothing. Errors count against the largest value."""
        for output, answer in zip(outputs, self._answers, strict=True):
            got, want = np.asarray(output, np.float64), np.asarray(answer.compute(), np.float64)
            wrong = ~(np.abs(got - want) <= max(answer.tolerance, rounding) * np.abs(want).max())
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return (
                    f"{wrong.sum():,} of {wrong.size:,} values are wrong; "
                    f"{list(at)} is {got[at]:.9g}, not {want[at]:.9g}"
                )
        return ""

    def _record(self, name: str, args: Sequence[object], result: int) -> None:
        indices = (*map(self._argument, args), result)
        self._source.chain.append(OperatorCall(len(self._source.chain), name, indices))

    def _argument(self, value: Any) -> int:
        if isinstance(value, Term):
            return value.index
        if not isinstance(value, list | tuple):
            return self._add(value)
        if all(isinstance(item, int) for item in value):
            return self._add(IntList(tuple(value)))
        return self._add(ValueList(tuple(map(self._argument, value))))

    def _add(self, value: VkValue) -> int:
        self._source.values.append(value)
        return len(self._source.values) - 1


def _declared(shape: Sequence[int], dtype: DTypeLike, constant: int = -1) -> VkTensor:
    return VkTensor(VkDataType[np.dtype(dtype).name.upper()], tuple(shape), constant)
