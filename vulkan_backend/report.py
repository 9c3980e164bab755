"""What an export did, and the notes on what a user may not expect of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from serialization.extras.metadata import CpuOperator
from serialization.stock.verdict import StockVerdict
from serialization.vk.operator_names import REPLACEABLE, STATE
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.ir.constant import SMALL_BYTES
from vulkan_backend.ir.graph import IrTensor
from vulkan_backend.options import Options
from vulkan_backend.partition.compiler import Compiled
from vulkan_backend.quantise.blocks import GROUP_STEP, Quantised
from vulkan_backend.quantise.calibration import ModelPlan
from vulkan_backend.quantise.convolutions import CONVOLUTION, QUANTISED_CONVOLUTION
from vulkan_backend.quantise.cost import QuantisationCost
from vulkan_backend.quantise.pt2e import dequantises
from vulkan_backend.quantise.quantiser import GROUP_SIZE

_NAMED = 3
_TRAINS_DIFFERENTLY = ("Dropout", "BatchNorm", "InstanceNorm")


@dataclass(frozen=True)
class QuantisedSize:
    bits_per_weight: float
    """The mean over the quantised weights, with their scales counted."""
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


@dataclass(frozen=True, kw_only=True)
class LoweringReport:
    """`print(report)` gives a summary. Counts are over all methods."""

    methods: tuple[str, ...]
    partitions: int
    delegated: dict[str, int]
    """How many calls of each operator the GPU runs, after folding and fusion."""
    cpu_operators: tuple[CpuOperator, ...]
    """Each call that stayed on the CPU, with its method, its layer and the reason."""
    weight_bytes: int
    notes: tuple[str, ...] = ()
    """What the user may not expect of the file, such as an option that changed nothing."""
    target: str = "shim"
    quantised: QuantisedSize | None = None
    cost: QuantisationCost | None = None
    """What quantisation loses. Calibration measures it, and so does the check of `vkpte export`."""

    def __str__(self) -> str:
        return "\n  ".join(self.lines())

    def lines(self) -> list[str]:
        lines = [
            f"{_count(sum(self.delegated.values()), 'GPU call')} in "
            f"{_count(self.partitions, 'partition')}, {_count(len(self.cpu_operators), 'CPU call')}"
            f", {self.weight_bytes / 2**20:.1f} MiB of weights"
        ]
        if self.quantised:
            lines.append(str(self.quantised))
        lines += self.cost.lines() if self.cost else []
        calls = Counter((c.operator, c.method, c.layer, c.reason) for c in self.cpu_operators)
        for (operator, method, layer, reason), count in calls.items():
            place = f"layer '{layer}' of {method}" if layer else method
            times = f" x{count}" if count > 1 else ""
            lines.append(f"CPU: {operator}{times} in {place}: {reason}")
        return [*lines, *(f"note: {note}" for note in self.notes)]


@dataclass(frozen=True, kw_only=True)
class ExportReport(LoweringReport):
    """With what only a whole file shows."""

    path: Path
    data_files: tuple[Path, ...]
    stock: StockVerdict
    """Whether ExecuTorch's C++ runtime can run the file, and which calls stop it."""

    def lines(self) -> list[str]:
        first, *rest = super().lines()
        files = (f"weights: {path}" for path in self.data_files)
        return [f"{self.path}: {first}", *files, *rest, *self._stock_lines()]

    def _stock_lines(self) -> list[str]:
        if self.target == "stock":
            return self.stock.lines(everything=False)
        if self.stock.runs and not self.stock.differences:
            return ["for runtime_shim; ExecuTorch's C++ runtime can run it too"]
        return [
            "for runtime_shim and `vkpte compile`; ExecuTorch's C++ backend needs target='stock'"
        ]


def lowering_report(
    partitions: Sequence[Compiled],
    options: Options,
    plan: ModelPlan,
    float32: Mapping[str, Float32Values],
    methods: Iterable[str],
    cpu_operators: Iterable[CpuOperator],
) -> LoweringReport:
    quantised = QuantisedSize.of(pair for part in partitions for pair in part.quantised)
    return LoweringReport(
        methods=tuple(methods),
        partitions=len(partitions),
        delegated=dict(Counter(call.name for part in partitions for call in part.chain)),
        cpu_operators=tuple(cpu_operators),
        weight_bytes=sum({b.key: b.size for part in partitions for b in part.blobs}.values()),
        notes=(
            *_quantisation_notes(partitions, options),
            *plan.notes,
            *_bits_notes(quantised, options.bits),
            *_half_notes(partitions, float32, options),
        ),
        target=options.target,
        quantised=quantised,
        cost=plan.cost,
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def training_notes(models: Mapping[str, Any]) -> Iterator[str]:
    for method, model in models.items():
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        training = [(path, type(each).__name__) for path, each in modules if each.training]
        if isinstance(model, torch.fx.GraphModule):  # Tracing has fixed the mode of all the rest.
            training = [pair for pair in training if any(w in pair[1] for w in _TRAINS_DIFFERENTLY)]
        if training:
            telling = (pair for pair in training if any(w in pair[1] for w in _TRAINS_DIFFERENTLY))
            path, kind = next(telling, training[0])
            subject = f"layer '{path}' ({kind})" if path else kind
            yield f"{subject} of {method} is in training mode; if not meant, call model.eval()"


def _quantisation_notes(partitions: Sequence[Compiled], options: Options) -> Iterator[str]:
    stored = [pair for part in partitions for pair in part.quantised]
    calls = [call for part in partitions for call in part.chain]
    sources = (node for part in partitions for node in part.sources)
    if options.target == "stock" and any(_wanted_narrow(node, options) for node in sources):
        yield "convolutions keep float weights, since target='stock' has no int8 form for them"
    if not options.quantize:
        return
    if not stored:
        yield (
            f"quantize={options.quantize!r} changed nothing: it applies to the float weights of "
            "linear layers, embeddings and convolutions on the GPU, and this model has none"
        )
        return
    wanted, changed = options.group_size or GROUP_SIZE, defaultdict(list)
    kernels = {call.args["weight"].constant for call in calls if call.name == QUANTISED_CONVOLUTION}
    matrices = [pair for pair in stored if pair[1].codes.constant not in kernels]
    for weight, form in matrices if options.quantize == "int4" else ():
        if not form.is_packed and not weight.shape[1] % GROUP_STEP:
            changed["int8, since a block's scale cannot be as small as theirs"].append(weight)
        elif not form.is_packed:
            changed[f"int8, since int4 needs rows that are a multiple of {GROUP_STEP}"].append(
                weight
            )
        elif form.group != min(wanted, weight.shape[1]):
            changed[f"groups of {form.group}, since {wanted} does not divide a row"].append(weight)
    for reason, weights in changed.items():
        yield f"{_listed(weights)} fell back to {reason}"
    if floats := [w for w in _large_weights(partitions) if w.dtype.is_floating_point]:
        yield (
            "quantize applies to weights that only linear layers, embeddings or convolutions read, "
            f"and left out {_listed(floats)}"
        )


def _wanted_narrow(node: Node, options: Options) -> bool:
    """Whether it is a convolution whose weight the user has quantised, or has asked export to."""
    if nodes.operator_name(node) != CONVOLUTION:
        return False
    weight = nodes.arguments(node)["weight"]
    return bool(options.quantize) or dequantises(nodes.operator_name(weight))


def _half_notes(
    partitions: Sequence[Compiled], seen: Mapping[str, Float32Values], options: Options
) -> Iterator[str]:
    if options.precision != "fp16":
        return
    for method, found in seen.items():
        if found.problem:
            yield (
                f"fp16 could not run {method} on example inputs ({found.problem}), so what stays "
                "float32 follows from the operators alone"
            )
    if kept := [w for w in _large_weights(partitions) if w.dtype == torch.float32]:
        yield f"fp16 keeps {_listed(kept)} in float32, as the model or its ranges need"


def _large_weights(partitions: Sequence[Compiled]) -> list[IrTensor]:
    """The model's large weights that are not quantised, nor replaceable."""
    inputs = {
        value: None
        for part in partitions
        for call in part.chain
        if call.name not in (STATE, REPLACEABLE)
        for value in call.inputs()
        if isinstance(value, IrTensor) and value.constant and value.nbytes > SMALL_BYTES
    }
    quantised = {_name(weight) for part in partitions for weight, _ in part.quantised}
    return [value for value in inputs if _name(value) not in {"", *quantised}]


def _name(weight: IrTensor) -> str:
    return weight.constant.names[0] if weight.constant and weight.constant.names else ""


def _listed(weights: Sequence[IrTensor]) -> str:
    names = list(dict.fromkeys(_name(weight) or weight.node for weight in weights))
    text = ", ".join(f"'{name}'" for name in names[:_NAMED])
    return text + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _bits_notes(size: QuantisedSize | None, bits: float | None) -> Iterator[str]:
    if size and bits and round(size.bits_per_weight, 2) > bits:
        yield (
            f"bits={bits:g} is not met, since some weights cannot be that narrow: convolutions are "
            "int8, and short or odd rows take more"
        )
