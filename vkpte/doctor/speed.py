"""Times each family of kernels, against the device's own arithmetic and bandwidth."""

import math
import timeit
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.player.device import Device, open_device
from runtime_shim.player.device.memory import Pool
from runtime_shim.player.device.saved_choices import read_choices
from runtime_shim.player.player import best_seconds, temporary_player
from vkpte.doctor import arithmetic, elements, products, rows
from vkpte.doctor.checks import HALF, Task

_RUNS = 3
_RUN_SECONDS = 0.02  # Quicker work is repeated, so that submitting it is a small part of the time.
_MOST_REPEATS = 64
_WIDTH = 4096
# The width and the feed-forward width of SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B.
_LLAMAS = (576, 1536), (2048, 8192), (4096, 14336)
_TOKENS = 1, 8, 128, 512  # A decode step, a short turn, and the two lengths of a prompt's chunks.
_BLOCKS = "4-bit blocks"  # What `--quantize int4` writes. The type "int4" is ExecuTorch's form.


@dataclass(frozen=True)
class Rate:
    family: str
    work: str
    shaders: list[str]
    seconds: float
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Speeds:
    flops_per_second: float
    """Of a shader that only multiplies and adds."""
    bytes_per_second: float
    """Of the driver's own copy or of a float32 matrix-vector product, whichever is faster."""
    rates: list[Rate]

    def nearest_limit(self, rate: Rate) -> tuple[str, float]:
        """The ceiling that the rate comes closest to, and its share of it."""
        shares = {
            "arithmetic": rate.flops_per_second / self.flops_per_second,
            "bandwidth": rate.bytes_per_second / self.bytes_per_second,
        }
        return max(shares.items(), key=lambda item: item[1])


def measure(
    wanted: str | None, families: Collection[str], progress: Callable[[int, int], None]
) -> Speeds:
    """With the kernels that a load would use now."""
    device = open_device(wanted)
    stream = Task(
        "", "", products.linear, (1, _stream_bytes(device) // 4 // _WIDTH, _WIDTH, "float32")
    )
    bandwidth = max(_copy_rate(wanted), _rates(wanted, stream)[0].bytes_per_second)
    tasks, rates = [task for task in _tasks(device) if task.family in families], []
    for done, task in enumerate(tasks, 1):
        rates += _rates(wanted, task)
        progress(done, len(tasks))
    return Speeds(arithmetic.measure(wanted), bandwidth, rates)


def _stream_bytes(device: Device) -> int:
    """More than most devices' caches hold, and little enough for a small device's memory."""
    most = 1 << (26 if device.info.kind == "software" else 28)
    return min(most, device.info.memory_bytes // 16, device.limits.max_allocation_bytes)


def _llama(device: Device) -> tuple[int, int]:
    """The largest that suits this kind of device, and whose float32 matrices it has room for."""
    suited = _LLAMAS[: {"software": 1, "discrete": 3}.get(device.info.kind, 2)]
    room = _stream_bytes(device) // 4
    return max((sizes for sizes in suited if math.prod(sizes) <= room), default=_LLAMAS[0])


def _linear(count: int, columns: int, depth: int, weights: str) -> Task:
    name = f"linear, {count}x{columns}x{depth} {weights}"
    dtype = HALF if weights == "float16" else np.float32
    return Task("products", name, products.linear, (count, columns, depth, weights, dtype))


def _linears(device: Device) -> list[Task]:
    """A Llama's up and down projections, which are most of a prompt's arithmetic."""
    width, inner = _llama(device)
    tasks = [
        _linear(tokens, columns, depth, weights)
        for weights in ("float32", _BLOCKS)
        for tokens in _TOKENS
        for columns, depth in ((inner, width), (width, inner))
    ]
    tasks += [_linear(128, inner, width, w) for w in products.WEIGHT_TYPES if w != "float32"]
    # One layer's matrix may stay in a cache between runs, as a whole model's weights cannot.
    for weights, bits in zip(products.WEIGHT_TYPES, (32, 16, 16, 8, 4), strict=True):
        tasks.append(_linear(1, _stream_bytes(device) * 8 // bits // _WIDTH, _WIDTH, weights))
    return tasks


def _tasks(device: Device) -> list[Task]:
    side = {"software": 512, "discrete": 2048}.get(device.info.kind, 1024)
    lines = _stream_bytes(device) // 4 // _WIDTH
    few, keys = lines // 4, 2 * lines
    return [
        *_linears(device),
        Task(
            "products", f"3x3 convolution, {side // 8}x56x56", products.convolution, (side // 8, 56)
        ),
        Task("attention", f"causal, 8x{side}x64", rows.attention, (8, side, 64, True)),
        Task("attention", f"decode, 16x{keys}x64", rows.cached_attention, (16, 1, keys, 64)),
        Task("rows", f"softmax, {few}x{_WIDTH}", rows.softmax, (few, _WIDTH)),
        Task("rows", f"layer norm, {few}x{_WIDTH}", rows.layer_norm, (few, _WIDTH)),
        Task("reductions", f"sum, {2 * few}x{_WIDTH}", rows.total, (2 * few, _WIDTH)),
        Task("elementwise", f"chain, {few}x{_WIDTH}", elements.gate, (few, _WIDTH)),
        Task("indexing", f"gather, {few}x{_WIDTH}", elements.lookup, (few, _WIDTH)),
        Task("stores", f"float16, {few}x{_WIDTH}", elements.narrowing, (few, _WIDTH)),
    ]


def _rates(wanted: str | None, task: Task) -> list[Rate]:
    """With exact activations, and then with int8 ones if this device would round them."""
    case, device, rates = task.case(0), open_device(wanted), []
    with temporary_player(device, case.blobs) as player:
        profile = DeviceProfile(player.limits, read_choices(device.physical))
        exact = case.compile(profile).plan
        rounded = case.compile(profile._replace(int8_activations=True)).plan
        plans = {task.name: exact}
        if rounded.pipelines != exact.pipelines:
            plans[f"{task.name}, int8 input"] = rounded
        for name, plan in plans.items():
            seconds = best_seconds(player, plan, case.inputs)
            if seconds < _RUN_SECONDS / 4:
                rounds = min(math.ceil(_RUN_SECONDS / seconds), _MOST_REPEATS)
                seconds = best_seconds(player, plan, case.inputs, rounds)
            shaders = sorted({pipeline.shader for pipeline in plan.pipelines})
            per_second = case.flops / seconds, case.nbytes / seconds
            rates.append(Rate(task.family, name, shaders, seconds, *per_second))
    return rates


def _copy_rate(wanted: str | None) -> float:
    """Bytes read and written in a second, with no shader of ours."""
    device = open_device(wanted)
    with device.exclusive(), closing(Pool(device.memory)) as pool:
        size = _stream_bytes(device)
        source, target = (pool.allocate(size) for _ in range(2))
        # Pages that were never written may all be one page of zeros.
        device.transfer.write(source, 0, np.ones(size, np.uint8))

        def copy() -> None:
            for _ in range(4):
                device.transfer.copy(source, target)
            device.queue.wait()

        return 8 * size / min(timeit.repeat(copy, repeat=_RUNS, number=1))
