"""One delegate of a program: its graph, and a bounded cache of plans by input shapes."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence

import numpy as np

from runtime_shim.compiler.compilation import Given, Shapes, Trace, trace
from runtime_shim.compiler.graph import Graph, device_dtype, host_dtype
from runtime_shim.compiler.planner import BudgetError
from runtime_shim.device_array import DeviceArray
from runtime_shim.player.caches import Caches
from runtime_shim.player.packing import narrowed
from runtime_shim.player.playback import Plan, Progress, Value
from runtime_shim.player.residency import PIECES_IN_BUDGET
from runtime_shim.player.resources import Resources
from runtime_shim.player.state import State
from serialization.errors import FormatError, InputError, VkpteError
from serialization.vk.graph import SymInt, VkTensor

MAX_PLANS = 8

PlanMaker = Callable[[Graph, Shapes, Resources], Plan]


class Delegate:
    def __init__(
        self,
        graph: Graph,
        resources: Resources,
        caches: Caches,
        peers: Sequence["Delegate"] = (),
        make_plan: PlanMaker | None = None,
    ) -> None:
        """`peers` are all the delegates of its program."""
        self.graph = graph
        self._peers = peers
        self._make_plan = make_plan
        self._resources = resources
        self._plans: OrderedDict[tuple[Shapes, int], Plan] = OrderedDict()
        self._caches, self._planned_for = caches, resources.epoch
        self._sizes = graph.inputs_used_as_sizes()
        values = graph.source.values
        self._inputs = [values[index] for index in graph.source.input_ids]
        outputs = [values[index] for index in graph.source.output_ids]
        self._output_dtypes = [host_dtype(v) if isinstance(v, VkTensor) else None for v in outputs]

    @property
    def input_count(self) -> int:
        return len(self._inputs)

    def run(
        self, inputs: Sequence[Value], keep_as: Sequence[np.dtype] | None = None
    ) -> list[Value]:
        """Run the graph. With `keep_as`, the outputs are DeviceArrays of those dtypes."""
        given = [self._converted(position, value) for position, value in enumerate(inputs)]
        shapes = tuple([self._known(position, value) for position, value in enumerate(given)])
        device = self._resources.device
        with device.exclusive():
            appended = self._caches.before_run(self.graph, given)
            results = self._plan(shapes, appended).run(given, self.graph.describe_in_model, keep_as)
            device.pipelines.save()
        return [
            value.astype(dtype, copy=False) if isinstance(value, np.ndarray) else value
            for value, dtype in zip(results, self._output_dtypes, strict=True)
        ]

    def prepare(self) -> None:
        """Plan and compile for the largest shapes, unless they depend on an integer input."""
        with self._resources.device.exclusive():
            if plan := self._largest_plan():
                plan.compile()
                self._resources.device.pipelines.save()

    def prepack(self, progress: Progress | None = None) -> None:
        with self._resources.device.exclusive():
            if plan := self._largest_plan():
                plan.prepack(progress)
                self._resources.device.pipelines.save()

    def with_plans(self, make_plan: PlanMaker) -> "Delegate":
        """A copy that shares the weights, arena and state, and runs the plans of `make_plan`."""
        return Delegate(self.graph, self._resources, self._caches, self._peers, make_plan)

    def traces(self) -> list[Trace]:
        """The traces of the plans that are cached."""
        return [plan.trace for plan in self._plans.values()]

    def _largest_shapes(self) -> Shapes | None:
        shapes = tuple(Given(value.dims) for value in self._inputs if isinstance(value, VkTensor))
        return shapes if len(shapes) == len(self._inputs) and not self._sizes else None

    def _largest_plan(self) -> Plan | None:
        if (shapes := self._largest_shapes()) is None:
            return None
        return self._plan(shapes, self._caches.appended_at_first(self.graph, shapes))

    def _known(self, position: int, value: Value) -> Given | int:
        """What a plan may depend on: an input's shape, and its values if they are used as sizes."""
        if not isinstance(value, np.ndarray | DeviceArray):
            return value
        return Given(
            value.shape, tuple(np.ravel(value).tolist()) if position in self._sizes else None
        )

    def _converted(self, position: int, given: Value) -> Value:
        value = self._inputs[position]
        try:
            if isinstance(value, VkTensor):
                held_as, device = device_dtype(value).numpy, self._resources.device
                if isinstance(given, DeviceArray) and (given._device, given._held_as) == (
                    device,
                    held_as,
                ):
                    return given
                return narrowed(np.asarray(given), held_as)
            number: int = np.asarray(given).item()
            return int(number) if isinstance(value, SymInt) else number
        except OverflowError as error:
            raise InputError(f"{self.graph.label}, input {position}: {error}") from None
        except (TypeError, ValueError):
            raise FormatError(
                f"{self.graph.label}: input {position} is of the wrong kind"
            ) from None

    def _plan(self, shapes: Shapes, appended: Collection[State]) -> Plan:
        resources, key = self._resources, (shapes, len(appended))
        resources.appended = appended
        while self._planned_for != resources.epoch or key not in self._plans:
            if self._planned_for != resources.epoch:
                self.close()
                self._planned_for = resources.epoch
            try:
                plan = (self._make_plan or self._new_plan)(self.graph, shapes, resources)
            except BudgetError as error:
                budget = self._least_budget(shapes, error.piece_bytes)
                raise InputError(f"{error}; {resources.least_setting(budget)}") from None
            if len(self._plans) == MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
            plan.admit()
            self._plans[key] = plan
        self._plans.move_to_end(key)
        return self._plans[key]

    @staticmethod
    def _new_plan(graph: Graph, shapes: Shapes, resources: Resources) -> Plan:
        return Plan(trace(graph, shapes, resources.planner()), resources)

    def _least_budget(self, shapes: Shapes, piece_bytes: int) -> int:
        """The smallest memory budget with which every delegate of the program can be planned.

        Planning is repeated after each weight that does not fit, since a later one may need more.
        """
        resources = self._resources
        pending = [(self, shapes), *((peer, peer._largest_shapes()) for peer in self._peers)]
        while pending:
            delegate, given = pending.pop()
            if given is None:
                continue
            try:
                planner = resources.planner()._replace(piece_bytes=piece_bytes)
                trace(delegate.graph, given, planner)
            except BudgetError as error:
                if error.piece_bytes > piece_bytes:
                    piece_bytes = error.piece_bytes
                    pending.append((delegate, given))
            except VkpteError:
                continue  # No budget cures this error. The run that meets it will report it.
        return piece_bytes * PIECES_IN_BUDGET

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()
