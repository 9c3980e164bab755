"""What a partitioner learns of whole methods, for the backend, which sees only their parts."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram
from torch.fx import Node

from serialization.errors import InputError
from serialization.extras.metadata import CpuOperator, MethodInfo
from vulkan_backend.frontend.half_ranges import Float32Values
from vulkan_backend.fx import nodes
from vulkan_backend.fx.signature import changing_weights
from vulkan_backend.options import Options
from vulkan_backend.partition.compiler import Compiled
from vulkan_backend.partition.shared_buffers import BufferUse, SeenBuffers
from vulkan_backend.quantise.calibration import ModelPlan, plan_model
from vulkan_backend.quantise.pt2e import is_quantised
from vulkan_backend.quantise.samples import Calibration

_numbers = itertools.count()


@dataclass(eq=False)
class Findings:
    """One method's."""

    batch: "Batch"
    info: MethodInfo | None = None
    program: ExportedProgram | None = None
    """Decomposed, with its real weights. Only `to_edge_transform_and_lower` shows it."""
    name: str = "forward"
    conditions: list[str] = field(default_factory=list)
    float32: Float32Values = field(default_factory=Float32Values)
    buffers: BufferUse = field(default_factory=BufferUse)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    partitions: list[Compiled] = field(default_factory=list)
    key: str = field(default_factory=lambda: f"vkpte.{next(_numbers)}")
    """Its calls carry their marks under this key, in the metadata that ExecuTorch's passes keep."""

    def mark(self, calls: Iterable[Node], marked: Mapping[str, Iterable[str]]) -> None:
        """`marked` has the names of the calls that get each mark."""
        names = {mark: set(each) for mark, each in marked.items()}
        for node in calls:
            marks = [mark for mark in names if node.name in names[mark]]
            node.meta["custom"] = {**node.meta.get("custom", {}), self.key: marks}

    def marked(self, program: ExportedProgram, mark: str) -> list[Node]:
        """The calls that ExecuTorch has made of those with this mark."""
        calls = nodes.all_calls(program.graph_module)
        return [node for node in calls if mark in node.meta.get("custom", {}).get(self.key, ())]


@dataclass(eq=False)
class Batch:
    """The methods that one partitioner lowers together."""

    options: Options
    calibration: Calibration | None = None
    weights: str | None = None
    """The name of the .ptd for the weights, without its suffix."""
    methods: list[Findings] = field(default_factory=list)
    buffers: SeenBuffers = field(default_factory=SeenBuffers)
    notes: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether ExecuTorch has begun to partition, and so has shown every method."""
    plan: ModelPlan | None = None
    """None until the backend starts to compile."""

    def add(self, info: MethodInfo, program: ExportedProgram, has_weights: bool) -> Findings:
        """A method that rounds its own activations gets no other rounding."""
        if is_quantised(program):
            self.options = replace(self.options, exact=True)
        self.methods.append(Findings(self, info, program if has_weights else None))
        return self.methods[-1]

    def find(self, program: ExportedProgram) -> Findings | None:
        """The method of which this is the edge program."""
        calls = nodes.all_calls(program.graph_module)
        keys = {key for node in calls for key in node.meta.get("custom", ())}
        return next((each for each in self.methods if each.key in keys), None)

    def planned_options(self) -> Options:
        """With bits shared out and rows calibrated, which waits for the methods' names."""
        if self.plan is None:
            self.plan = self._planned() if self.options.bits or self.calibration else ModelPlan()
        return replace(self.options, plan=self.plan.matrices)

    def _planned(self) -> ModelPlan:
        programs = {each.name: each.program for each in self.methods if each.program}
        if not programs:
            raise InputError(
                "bits and calibration need the model's weights, which ExecuTorch shows a "
                "partitioner only in to_edge_transform_and_lower"
            )
        changing: set[Hashable] = changing_weights(programs.values())
        options = self.options
        return plan_model(programs, changing, options.quantiser, options.bits, self.calibration)
