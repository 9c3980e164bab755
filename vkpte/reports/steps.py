"""A method as one list of steps in running order, with all that is known of each."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field

from runtime_shim.debugging import CallTime, Footprint, Profile
from runtime_shim.debugging.calls import CPU, Call, CallTable, HostCall
from runtime_shim.debugging.footprint import Moment
from serialization.vk.operator_names import DECLARATIONS
from vkpte.debugging.results import Comparison, Row


@dataclass
class ReportStep:
    operator: str
    module: str | None = None
    source: str = ""
    on_cpu: bool = False
    sources: list[int] = field(default_factory=list)
    """The steps whose results it reads, by position in the list."""
    errors: Row | None = None
    time: CallTime | None = None
    memory: Moment | None = None


def list_steps(
    table: CallTable,
    comparison: Comparison | None = None,
    profile: Profile | None = None,
    footprint: Footprint | None = None,
) -> list[ReportStep]:
    ports: dict[tuple[int, int], list[int]] = {}
    for delegate, index, value in table.ports:
        ports.setdefault((delegate, index), []).append(value)
    calls: list[tuple[int, int, Call | HostCall]] = [
        (call.delegate, call.index, call) for call in _working(table, comparison, profile)
    ]
    calls += [(call.position, 0, call) for call in table.host_calls]
    steps: dict[tuple[int, int], ReportStep] = {}
    writers: dict[Hashable, int] = {}
    for position, index, call in sorted(calls, key=lambda item: item[:2]):
        if isinstance(call, Call):
            place, step = (position, index), ReportStep(call.operator, call.module, call.source)
            # A delegate's inputs and outputs are also values of the method.
            reads, writes = (
                [key for i in ids for key in ((position, i), *ports.get((position, i), ()))]
                for ids in (call.reads, call.writes)
            )
        else:
            place, step = (CPU, position), ReportStep(call.operator, on_cpu=True)
            reads, writes = list(call.reads), list(call.writes)
        step.sources = sorted({writers[key] for key in reads if key in writers})
        writers |= dict.fromkeys(writes, len(steps))
        steps[place] = step

    for timed in profile.calls if profile else ():
        step = steps[timed.delegate, timed.call]
        if step.time:
            step.time.add(timed)  # A loop runs a call many times.
        else:
            step.time = copy.copy(timed)
    for moment in footprint.timeline if footprint else ():
        if held := steps.get((moment.delegate, moment.call)):
            held.memory = moment
    found = list(steps.values())
    for row in comparison.operators if comparison else ():
        if row.delegate is None or row.call is None:
            step = _host_step(steps, row) or ReportStep(row.operator, on_cpu=True)
            found += [step] * all(step is not other for other in steps.values())
        else:
            step = steps[row.delegate, row.call]
        step.errors, step.module, step.source = row, row.module, row.source
        step.operator = row.operator
    return found


def _working(
    table: CallTable, comparison: Comparison | None, profile: Profile | None
) -> list[Call]:
    """The calls, except those that only declare a constant, a buffer or a buffer's new value.

    A language model has a hundred of them, each with an edge as long as the whole graph.
    """
    measured = {(row.delegate, row.call) for row in (comparison.operators if comparison else ())}
    measured |= {(call.delegate, call.call) for call in (profile.calls if profile else ())}
    declared = {
        (call.delegate, *call.writes) for call in table.calls if call.operator in DECLARATIONS
    }
    return [
        call
        for call in table.calls
        if (call.delegate, *call.writes) not in declared or (call.delegate, call.index) in measured
    ]


def _host_step(steps: dict[tuple[int, int], ReportStep], row: Row) -> ReportStep | None:
    """The last CPU call of the row's operator before the delegate that reads its result."""
    name = row.operator.split(".")[1:2]
    for (delegate, position), step in reversed(steps.items()):
        is_earlier = delegate == CPU and position < (row.delegate or 0) and step.errors is None
        if is_earlier and [step.operator.partition("::")[2].partition(".")[0]] == name:
            return step
    return None
