"""Holds a graph's symbolic plans against those for concrete sizes, over a sweep of lengths."""

import random
from unittest import mock

from runtime_shim.compiler import compilation
from runtime_shim.compiler.compilation import compile_graph
from runtime_shim.compiler.planner import DeviceProfile
from serialization import VkpteError
from serialization.plan import Plan
from serialization.plan.expressions import evaluate

LENGTHS = range(2, 258)
FEW = 48
"""Most operators need one to three plans. A reduction on a GPU has a pipeline for each size of
team in each of its passes, and so needs the most."""


def concrete_plan(graph, profile, sizes):
    try:
        return compile_graph(graph, profile, sizes).plan
    except VkpteError:
        return None


def plans_of_sweep(graph, profile, sizes_at, lengths=LENGTHS, samples=6):
    """How many plans the lengths need. At seeded ones, each must equal the concrete plan."""
    pairs = zip(sizes_at(lengths[0]), sizes_at(lengths[-1]), strict=True)
    variables = [at for at, (first, last) in enumerate(pairs) if first != last]
    sampled, plans = random.Random(str(sizes_at(0))).sample(lengths, samples), []
    for length in lengths:
        sizes = sizes_at(length)
        plan = next((p for p in plans if evaluate(p.expressions, sizes) is not None), None)
        if plan is None and (expected := concrete_plan(graph, profile, sizes)):
            plan = compile_graph(graph, profile, sizes, variables).plan
            plans.insert(0, plan := Plan.from_bytes(plan.to_bytes()))
            assert plan.at(sizes) == expected, f"the plan made at {sizes}"
        elif plan and length in sampled:
            assert plan.at(sizes) == concrete_plan(graph, profile, sizes), f"at {sizes}"
    return len(plans)


def plans_by_axis(run, most_axes=None):
    """Sweeps each size of a graph that was exported for fixed ones, along with those equal to it.

    A size that the graph's constants fix is left out.
    """
    profile, counts = DeviceProfile(run.limits), {}
    with mock.patch.object(compilation, "_check_bounds"):
        candidates = sorted({size for size in run.sizes if size > 1})
        for swept in random.Random(str(run.sizes)).sample(candidates, len(candidates)):

            def sizes_at(length, swept=swept):
                return tuple(length if size == swept else size for size in run.sizes)

            if len(counts) != most_axes and concrete_plan(
                run.graph, profile, sizes_at(LENGTHS[-2])
            ):
                counts[swept] = plans_of_sweep(run.graph, profile, sizes_at)
    return counts
