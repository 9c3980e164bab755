"""Which shaders a case of the operator table must run, since any right answer passes its check."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from runtime_shim import delegate
from runtime_shim.compiler.compilation import Compilation, compile_graph
from runtime_shim.compiler.graph import Graph, Sizes
from runtime_shim.compiler.shaders import manifest
from runtime_shim.limits import Limits
from serialization.plan import Plan
from tests.operators.cases import Case

# A family is the first word of a shader's name. Each operator must run a shader of its family,
# and one that is not listed may run only those of `ELEMENTWISE`.
_OPERATORS = {
    "attend": "scaled_dot_product_attention",
    "cell": "recurrent",
    "eliminate": "cholesky solve",
    "fft": "fft",
    "gather": """embedding gather index index_select grid_sampler_2d grid_sampler_3d
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d upsample_nearest2d upsample_bilinear2d""",
    "gemm": "addmm bmm convolution linear mm",
    "pool": """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices""",
    "reduce": """_native_batch_norm_legit amax amin any argmax argmin cumprod cumsum max mean
        min prod sum var""",
    "roi": "roi_align",
    "rows": "_log_softmax _softmax native_group_norm native_layer_norm rms_norm",
    "scatter": "_embedding_bag_forward_only index_put scatter scatter_add scatter_reduce",
    "sort": "sort topk",
}
FAMILIES = {name: family for family, names in _OPERATORS.items() for name in names.split()}
ELEMENTWISE = {"map", "chain"}
# What may stand in for a family on a CPU driver, or within tiny limits.
_STAND_INS = {"attend": "gemm", "rows": "reduce"}


class Run(NamedTuple):
    graph: Graph
    limits: Limits
    sizes: Sizes
    compilation: Compilation


@contextmanager
def recorded_runs() -> Iterator[list[Run]]:
    """What is compiled meanwhile. Each plan goes through its bytes before it is played."""
    runs = []

    def record(graph, profile, sizes):
        compilation = compile_graph(graph, profile, sizes)
        runs.append(Run(graph, profile.limits, sizes, compilation))
        plan = Plan.from_bytes(compilation.plan.to_bytes())
        assert plan == compilation.plan
        return dataclasses.replace(compilation, plan=plan)

    with mock.patch.object(delegate, "compile_graph", record):
        yield runs


def assert_shaders(case: Case, run: Run) -> None:
    limits, shaders = run.limits, {pipeline.shader for pipeline in run.compilation.plan.pipelines}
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
    for problem, matmul in run.compilation.matmuls:
        assert matmul.variant.shader in shaders, note
        if limits.variant in {variant.name for variant in problem.candidates(limits)}:
            assert matmul.variant.name == limits.variant, note
