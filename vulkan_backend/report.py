"""What an export did."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from serialization.extras.metadata import CpuOperator
from serialization.stock.verdict import StockVerdict
from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.quantise.blocks import Quantised
from vulkan_backend.quantise.cost import QuantisationCost


@dataclass(frozen=True)
class QuantisedSize:
    bits_per_weight: float
    """Of the quantised weights, with their scales."""
    weights: dict[str, int]
    """How many weights have codes of each width, such as "int4"."""

    @classmethod
    def of(cls, pairs: Iterable[tuple[IrTensor, Quantised]]) -> "QuantisedSize | None":
        """From each weight and what it became. One that several methods read counts once."""
        forms = {
            (weight.constant and weight.constant.names[:1], weight.shape, form.bits): (weight, form)
            for weight, form in pairs
        }
        once = sorted(forms.values(), key=lambda pair: pair[1].bits)
        counts = Counter[str]()
        for weight, form in once:
            counts[f"int{form.bits}"] += weight.numel
        size = sum(form.nbytes for _, form in once)
        return cls(8 * size / counts.total(), dict(counts)) if once else None

    def __str__(self) -> str:
        total = sum(self.weights.values())
        shares = ", ".join(f"{count / total:.0%} {kind}" for kind, count in self.weights.items())
        return f"quantised: {self.bits_per_weight:.2f} bits a weight ({shares})"


@dataclass(frozen=True)
class ExportReport:
    """`print(report)` gives a summary. Counts are over all methods."""

    path: Path
    data_files: tuple[Path, ...]
    methods: tuple[str, ...]
    partitions: int
    delegated: dict[str, int]
    """How many calls of each operator the GPU runs, after folding and fusion."""
    cpu_operators: tuple[CpuOperator, ...]
    """Each call that stayed on the CPU, with its method, its layer and the reason."""
    weight_bytes: int
    stock: StockVerdict
    """Whether ExecuTorch's C++ runtime can run the file, and which calls stop it."""
    notes: tuple[str, ...] = ()
    """What the user may not expect of the file, such as an option that changed nothing."""
    target: str = "shim"
    quantised: QuantisedSize | None = None
    cost: QuantisationCost | None = None
    """What quantisation loses. Calibration measures it, and so does the check of `vkpte export`."""

    def __str__(self) -> str:
        lines = [
            f"{self.path}: {_count(sum(self.delegated.values()), 'GPU call')} in "
            f"{_count(self.partitions, 'partition')}, {_count(len(self.cpu_operators), 'CPU call')}"
            f", {self.weight_bytes / 2**20:.1f} MiB of weights"
        ]
        lines += [f"  weights: {path}" for path in self.data_files]
        if self.quantised:
            lines.append(f"  {self.quantised}")
        lines += [f"  {line}" for line in (self.cost.lines() if self.cost else ())]
        calls = Counter((c.operator, c.method, c.layer, c.reason) for c in self.cpu_operators)
        for (operator, method, layer, reason), count in calls.items():
            place = f"layer '{layer}' of {method}" if layer else method
            times = f" x{count}" if count > 1 else ""
            lines.append(f"  CPU: {operator}{times} in {place}: {reason}")
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join([*lines, *(f"  {line}" for line in self._stock_lines())])

    def _stock_lines(self) -> list[str]:
        if self.target == "stock":
            return self.stock.lines(everything=False)
        if self.stock.runs and not self.stock.differences:
            return ["for runtime_shim; ExecuTorch's C++ runtime can run it too"]
        return ["for runtime_shim; for ExecuTorch's C++ runtime, export with target='stock'"]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
