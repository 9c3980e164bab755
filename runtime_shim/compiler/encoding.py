"""The last steps of lowering: cut the launches to the device's limits, and encode them."""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

from runtime_shim.compiler.encoder import Dispatch, encode
from runtime_shim.compiler.kernels.sharing import share_pipelines
from runtime_shim.compiler.launch import Launch, ShaderLaunch
from runtime_shim.compiler.planner import CallContext, Planner, Worklist

Note = Callable[[Launch], object]
"""Is told which launch is being worked on, so that an error can name its call."""


def split_all(planner: Planner, launches: Iterable[Launch], note: Note = id) -> list[ShaderLaunch]:
    planner = planner._replace(worklist=Worklist())
    for launch in launches:
        note(launch)
        launch.split(planner.for_call(CallContext(launch.calls, launch.checks_halves)))
    return cast(list[ShaderLaunch], planner.worklist.launches)


def encode_all(
    planner: Planner, launches: Sequence[ShaderLaunch], note: Note = id
) -> list[Dispatch]:
    dispatches = []
    for launch in share_pipelines(launches):
        note(launch)
        dispatches.append(encode(launch, planner))
    return dispatches


def dispatches_of(planner: Planner) -> list[Dispatch]:
    """Of what was recorded outside any graph, with nothing fused."""
    return encode_all(planner, split_all(planner, planner.worklist.launches))
