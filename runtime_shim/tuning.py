"""Times each variant of a program's matrix products, on random data of the same shapes."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime_shim.compiler.compilation import compile_launches
from runtime_shim.compiler.kernels.elementwise import copy_of
from runtime_shim.compiler.kernels.gemm import Matmul
from runtime_shim.compiler.kernels.variants import BASELINE, Problem, Variant
from runtime_shim.compiler.planner import DeviceProfile, Planner, Worklist
from runtime_shim.compiler.tensor import F16, F32, Scratch, SplatOrIota, Tensor
from runtime_shim.player.device.saved_choices import add_choices
from runtime_shim.player.player import Player, best_seconds, temporary_player
from runtime_shim.program import Program

_WORK_PER_RUN = 1 << 26  # Small matmuls are repeated up to this, so that submitting is no part.
_MARGIN = 0.95  # What a variant must take of the default's time, to rule out noise.


@dataclass(frozen=True)
class Tuned:
    problem: str
    default: str
    winner: str
    seconds: dict[str, float]
    """By variant."""
    wrong: list[str]
    """Variants whose answer differs from the baseline kernel's. They cannot win."""


def tune(program: Program, progress: Callable[[int, int], None] | None = None) -> list[Tuned]:
    """Tune for the shapes that the program has run or prepared. Later loads use the winners."""
    with program.internals() as internals:
        engine = internals.engine
        if engine is None:
            return []
        compilations = [each for delegate in engine.delegates for each in delegate.compilations()]
    matmuls = dict(pair for each in compilations for pair in each.matmuls)
    results = []
    for problem, matmul in matmuls.items():
        with temporary_player(engine.device, {}, engine.max_submit_ms) as player:
            results.append(_race(problem, matmul, player))
        if progress:
            progress(len(results), len(matmuls))
    add_choices(engine.device.physical, {result.problem: result.winner for result in results})
    return results


def _race(problem: Problem, matmul: Matmul, player: Player) -> Tuned:
    limits = player.device.limits
    matmul, inputs = _with_random_operands(matmul, problem.halves)
    repeats = min(max(_WORK_PER_RUN // problem.work, 1), 64)
    default = problem.choose(limits)
    expected, _ = _measure(matmul, inputs, BASELINE, 1, player)
    rounds = matmul.operands["result"].dtype == F16
    seconds, wrong = {}, []
    for variant in problem.candidates(limits):
        if variant.tile == 1 and problem.rows > 4 and variant != default:
            continue  # It reads every weight once for each row.
        answer, seconds[variant.name] = _measure(matmul, inputs, variant, repeats, player)
        allowed = max(4e-3 if rounds else 1e-4, variant.rounding_error) * np.abs(expected).max()
        if not np.abs(answer - expected).max() <= allowed:
            wrong.append(variant.name)
    scores = {
        name: taken * (_MARGIN if name == default.name else 1)
        for name, taken in seconds.items()
        if name not in wrong
    }
    winner = min(scores, key=scores.__getitem__, default=BASELINE.name)
    return Tuned(str(problem), default.name, winner, seconds, wrong)


def _with_random_operands(
    matmul: Matmul, halves: bool
) -> tuple[Matmul, list[tuple[Tensor, np.ndarray]]]:
    random = np.random.default_rng(0)
    operands, inputs = dict(matmul.operands), []
    for name, tensor in matmul.operands.items():
        old = tensor.storage
        if isinstance(old, SplatOrIota):
            continue
        storage = Scratch(old.encoding, old.size, old.granule)
        operands[name] = dataclasses.replace(tensor, storage=storage)
        if not old.encoding.is_float:
            values = random.integers(0, 256, storage.nbytes, np.uint8)
        else:
            values = random.random(old.size, np.float32) - 0.5
            values = (values.astype(np.float16) if halves else values).astype(old.encoding.numpy)
        inputs.append((operands[name], values))
    return dataclasses.replace(matmul, operands=operands), inputs


def _measure(
    matmul: Matmul,
    inputs: list[tuple[Tensor, np.ndarray]],
    variant: Variant,
    repeats: int,
    player: Player,
) -> tuple[np.ndarray, float]:
    planner = Planner(DeviceProfile(player.limits), Worklist())
    tensors, arrays = zip(*inputs, strict=True)
    planner.record(matmul.replace(variant=variant, loop=None))
    alone = compile_launches(planner, tensors, [])
    answer = copy_of(planner, matmul.operands["result"], F32)
    (values,) = player.run(player.load(compile_launches(planner, tensors, [answer])), arrays)
    return np.asarray(values), best_seconds(player, alone, arrays, repeats)
