"""Which shaders a case of the operator table must run, since any right answer passes its check."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from runtime_shim.compiler.compilation import Trace
from runtime_shim.compiler.shaders import manifest
from runtime_shim.player.device.limits import Limits
from runtime_shim.player.playback import Plan
from tests.operators.cases import Case

# A family is the first word of a shader's name. Each operator must run a shader of its family,
# and one that is not listed may run only those of `ELEMENTWISE`.
_OPERATORS = {
    "attend": "scaled_dot_product_attention",
    "cell": "recurrent",
    "fft": "fft",
    "gather": """embedding gather index index_select grid_sampler_2d grid_sampler_3d
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d upsample_nearest2d upsample_bilinear2d""",
    "gemm": "addmm bmm convolution linear mm",
    "pool": """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices""",
    "reduce": """_native_batch_norm_legit amax amin any argmax argmin cumsum max mean min prod
        sum var""",
    "rows": "_log_softmax _softmax native_group_norm native_layer_norm rms_norm",
    "scatter": "_embedding_bag_forward_only index_put scatter scatter_add scatter_reduce",
    "sort": "sort topk",
}
FAMILIES = {name: family for family, names in _OPERATORS.items() for name in names.split()}
ELEMENTWISE = {"map", "chain"}
# What may stand in for a family on a CPU driver, or within tiny limits.
_STAND_INS = {"attend": "gemm", "rows": "reduce"}


class Run(NamedTuple):
    trace: Trace
    limits: Limits


@contextmanager
def recorded_runs() -> Iterator[list[Run]]:
    """The plans whose dispatches are submitted meanwhile."""
    runs, replay = [], Plan.replay

    def record(plan: Plan) -> None:
        replay(plan)
        runs.append(Run(plan.trace, plan._resources.device.limits))

    with mock.patch.object(Plan, "replay", record):
        yield runs


def assert_shaders(case: Case, run: Run) -> None:
    trace, limits = run
    shaders = {dispatch.kernel.shader for dispatch in trace.dispatches}
    families = {shader.partition("_")[0] for shader in shaders}
    family, note = FAMILIES.get(case.operator), f"{sorted(shaders)} ran, with {limits}"
    if case.runs is not None:
        assert families == set(case.runs.split()), note
    elif family is None:
        assert families, note
        assert families <= ELEMENTWISE, note
    else:
        assert family in families or (not limits.gpu and _STAND_INS.get(family) in families), note

    if limits.gpu:
        assert not any("lanes" in shader for shader in shaders), note
    if not limits.features:
        assert not any(manifest()[shader].subgroups for shader in shaders), note
    for problem, product in trace.products.items():
        assert product.variant.shader in shaders, note
        if limits.variant in {variant.name for variant in problem.candidates(limits)}:
            assert product.variant.name == limits.variant, note
