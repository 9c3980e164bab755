"""Fewer pipelines for one plan, since each takes time to compile and a driver keeps megabytes."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from runtime_shim.compiler.kernels.gemm import OWN_OPERANDS, with_stand_ins
from runtime_shim.compiler.launch import ShaderLaunch

_COMPARED = (*OWN_OPERANDS, "a", "residual", "column")


def share_pipelines(launches: Sequence[ShaderLaunch]) -> list[ShaderLaunch]:
    """A product borrows the pipeline of one that only does more: it skips that one's chain, or
    gives its siblings no work."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for position, launch in enumerate(launches):
        if "SIBLINGS" in launch.constants:
            groups[_common(launch)].append(position)
    shared = list(launches)
    for positions in groups.values():
        chain = next((launches[at].chain for at in positions if launches[at].chain), ())
        siblings = any(launches[at].constants["SIBLINGS"] for at in positions)
        for at in positions if chain or siblings else ():
            launch = launches[at]
            shared[at] = launch.replace(
                chain=launch.chain or chain,
                operands=with_stand_ins(launch.operands) if siblings else launch.operands,
                arguments={**launch.arguments, "skips_chain": int(not launch.chain)},
                constants={**launch.constants, "SIBLINGS": siblings},
            )
    return shared


def _common(launch: ShaderLaunch) -> Hashable:
    constants = {**launch.constants, "SIBLINGS": False}
    encodings = [(t := launch.operands.get(name)) and t.storage.encoding for name in _COMPARED]
    return launch.shader, launch.checks_halves, *constants.items(), *encodings
