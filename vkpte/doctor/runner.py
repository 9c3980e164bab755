"""Runs each check on every kernel that could serve it, and finds what to avoid if one is wrong."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from runtime_shim.compiler.kernels.variants import Problem
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.limits import Limits
from runtime_shim.player.device import open_device
from runtime_shim.player.device.saved_choices import Avoidance
from runtime_shim.player.player import temporary_player
from runtime_shim.profiles import DESKTOP, PROFILES
from serialization import DeviceError, DeviceMemoryError, InputError
from serialization.plan import Pipeline
from vkpte.doctor.checks import Task


@dataclass
class Finding:
    """One check on one choice of kernels."""

    family: str
    check: str
    shaders: list[str]
    variants: list[str]
    fault: str
    """Empty if the answer was right."""
    remedy: str = ""
    """What has to be avoided for the answer to be right. Empty if nothing helps."""


class Runner:
    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._limits = open_device(wanted, avoiding=False).limits
        self._seeds = itertools.count()
        self._findings: dict[tuple[str, tuple[Pipeline, ...]], Finding] = {}
        self._covered: set[tuple[str, str]] = set()
        self.avoidance = Avoidance()

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def run(self, tasks: Sequence[Task], progress: Callable[[int, int], None]) -> None:
        """What is avoided brings other kernels into use, so the tasks are repeated for those."""
        before = None
        while before != self.avoidance:
            before = self.avoidance
            for done, task in enumerate(tasks, 1):
                for limits in self._kernel_sets():
                    problems = self._check(task, limits)
                if task.topic:
                    self._check_variants(task, problems)
                progress(done, len(tasks))

    def _kernel_sets(self) -> Iterator[Limits]:
        """Those that this device would use, and on a CPU also a desktop card's and a phone's.

        Each comes with and without the optional features.
        """
        others = [] if self._limits.gpu else [DESKTOP, PROFILES["adreno"]]
        for profile in self._limits.profile, *others:
            yield dataclasses.replace(self._limits, profile=profile, features=frozenset())
            yield dataclasses.replace(self._limits, profile=profile)

    def _check_variants(self, task: Task, problems: Sequence[Problem]) -> None:
        limits = dataclasses.replace(self.avoidance.applied_to(self._limits), rounding=True)
        problems = [
            dataclasses.replace(p, roundable=p.weights.startswith("packed")) for p in problems
        ]
        for variant in (v for problem in problems for v in problem.candidates(limits)):
            if (task.topic, variant.name) not in self._covered:
                self._check(task, dataclasses.replace(limits, variant=variant.name))

    def _check(self, task: Task, limits: Limits) -> list[Problem]:
        limits = self.avoidance.applied_to(limits)
        finding, problems = self._attempt(task, limits)
        if finding.fault and (remedy := self._remedy(task, limits, finding)):
            self.avoidance |= remedy
        return problems

    def _remedy(self, task: Task, limits: Limits, finding: Finding) -> Avoidance:
        """The least that makes the answer right: some variants, one feature, or all features."""
        wrong, variants = [finding], frozenset[str]()
        remedy = Avoidance()
        while not remedy and not variants.issuperset(wrong[-1].variants):
            variants = variants.union(wrong[-1].variants)
            try:
                other, _ = self._attempt(task, Avoidance(variants).applied_to(limits))
            except DeviceError:  # No variant is left.
                break
            if other.fault:
                wrong.append(other)
            else:
                remedy = Avoidance(variants)
        for features in (*({name} for name in sorted(limits.features)), limits.features):
            without = Avoidance(features=frozenset(features))
            if not remedy and not self._attempt(task, without.applied_to(limits))[0].fault:
                remedy = without
        for each in wrong:
            each.remedy = each.remedy or str(remedy)
        return remedy

    def _attempt(self, task: Task, limits: Limits) -> tuple[Finding, list[Problem]]:
        """Kernels that have had this task already are not run again."""
        case = task.case(next(self._seeds))
        # The device is looked up each time, so that one which was lost is opened anew.
        with temporary_player(open_device(self._wanted, avoiding=False), case.blobs) as player:
            limits = dataclasses.replace(limits, max_work=player.limits.max_work)
            compilation = case.compile(DeviceProfile(limits))
            plan, matmuls = compilation.plan, dict(compilation.matmuls)
            used = [matmul.variant for matmul in matmuls.values()]
            variants = sorted({variant.name for variant in used})
            rounding = max((variant.rounding_error for variant in used), default=0)
            self._covered.update((task.topic, name) for name in variants)
            if (key := (task.name, plan.pipelines)) not in self._findings:
                try:
                    fault = case.fault(player.run(player.load(plan), case.inputs), rounding)
                except DeviceMemoryError:
                    raise  # It says nothing about the kernel.
                except (DeviceError, InputError) as error:
                    fault = str(error)
                shaders = sorted({pipeline.shader for pipeline in plan.pipelines})
                self._findings[key] = Finding(task.family, task.name, shaders, variants, fault)
        return self._findings[key], list(matmuls)
