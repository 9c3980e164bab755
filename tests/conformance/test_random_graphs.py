"""Small random graphs against eager PyTorch, fused and not. `VKPTE_EXAMPLES=2000` runs many.

Values are small multiples of 1/4 and the operators keep them exact, so that comparisons, ties and
casts have one right answer. Inexact operators come only last.
"""

import os
from random import Random

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st

import vulkan_backend
from tests.comparing import assert_matches
from tests.harness import DEVICES, Function, load

DTYPES = [torch.float32, torch.float32, torch.float16, torch.int64, torch.int32, torch.int8]
DTYPES += [torch.uint8, torch.bool]
MAX_LENGTH = 21


def weight(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 5 - 2).float().view(shape)


def siblings(x, n):
    products = [F.linear(x, weight(width, x.shape[-1])) for width in (3, 17 * n, 16)]
    return torch.cat([products[0].amax(-1, keepdim=True), products[1].flip(-1), products[2]], -1)


# Each takes two earlier values, an axis of the first, and a small number.
EXACT = {
    "add": lambda x, y, d, n: x + y,
    "sub": lambda x, y, d, n: x - y,
    "mul": lambda x, y, d, n: x * y.clamp(max=2),
    "scalar": lambda x, y, d, n: x * n + 1,
    "size": lambda x, y, d, n: x + x.shape[d],
    "maximum": lambda x, y, d, n: torch.maximum(x, y),
    "compare": lambda x, y, d, n: (x > y) ^ (x == n),
    "where": lambda x, y, d, n: torch.where(x > n, x, y),
    "floor_divide": lambda x, y, d, n: x // -n,
    "remainder": lambda x, y, d, n: x % n,
    "relu": lambda x, y, d, n: x.relu(),
    "cast": lambda x, y, d, n: x.float().clamp(0, 99).to(y.dtype),
    "transpose": lambda x, y, d, n: x.transpose(d, -1),
    "flip": lambda x, y, d, n: x.flip(d),
    "slice": lambda x, y, d, n: x[..., n - 1 :: n],
    "select": lambda x, y, d, n: x.select(d, -1),
    "expand": lambda x, y, d, n: x.unsqueeze(0).expand(n, *x.shape),
    "flatten": lambda x, y, d, n: x.flatten(d),
    "repeat": lambda x, y, d, n: x.repeat_interleave(n, d),
    "cat": lambda x, y, d, n: torch.cat([x, y], d),
    "pad": lambda x, y, d, n: F.pad(x, (n, 1)),
    "sum": lambda x, y, d, n: x.sum(d, keepdim=n > 1),
    "amax": lambda x, y, d, n: x.amax(d, keepdim=n > 1),
    "any": lambda x, y, d, n: x.any(d),
    "argmax": lambda x, y, d, n: x.argmax(d),
    "cumsum": lambda x, y, d, n: x.cumsum(d),
    "sort": lambda x, y, d, n: x.sort(d)[0],
    "gather": lambda x, y, d, n: x.gather(d, x.argmin(d, keepdim=True)),
    "index": lambda x, y, d, n: x[torch.tensor([0, -1, 0])],
    "matmul": lambda x, y, d, n: x.float() @ y.float().transpose(-1, -2),
    "linear": lambda x, y, d, n: F.linear(x.float(), weight(7 * n, x.shape[-1])).relu(),
    "siblings": lambda x, y, d, n: siblings(x.float(), n),
    "residual": lambda x, y, d, n: F.linear(x.float(), weight(*x.shape[-1:] * 2)) * n + y,
    "conv": lambda x, y, d, n: F.conv1d(x.float(), weight(5, x.shape[-2], n), padding=1),
    "pool": lambda x, y, d, n: F.max_pool1d(x.float(), n, padding=n // 2),
}
INEXACT = {
    "none": lambda x: x,
    "softmax": lambda x: x.float().softmax(-1),
    "mean": lambda x: x.float().mean(0),
    "gelu": lambda x: F.gelu(x.float().clamp(min=-2)),
}


def evaluate(steps, last, *inputs):
    values = list(inputs)
    for name, first, second, axis, number in steps:
        x = values[first]
        values.append(EXACT[name](x, values[second], axis % max(x.dim(), 1), number))
    return INEXACT[last](values[-1]), values[len(values) // 2 + 1]


def is_exact(x):
    limit = 400 if x.dtype == torch.float16 else 20_000
    return x.dtype in DTYPES and x.numel() < 20_000 and bool((x.double().abs() < limit).all())


@settings(
    max_examples=int(os.environ.get("VKPTE_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # A failure prints its graph, and exports are too slow to shrink it.
    suppress_health_check=list(HealthCheck),
)
# Hypothesis mixes the constants of our source into integers, so any edit would change the seeds.
@given(seed=st.lists(st.booleans(), min_size=32, max_size=32))
def test_random_graph(tmp_path, seed):
    random = Random(bytes(seed))
    shape = [random.choice([1, 2, 3, 5, 17]) for _ in range(random.randint(1, 4))]
    dynamic = random.randrange(len(shape)) if random.random() < 0.5 else None
    dtypes = random.choices(DTYPES, k=2)
    generator = torch.Generator().manual_seed(random.getrandbits(31))

    def inputs_of(length):
        sizes = [length if axis == dynamic else size for axis, size in enumerate(shape)]
        whole = [torch.randint(-6, 7, sizes, generator=generator) for _ in dtypes]
        return [
            (x / 4 if t.is_floating_point else x).to(t) for x, t in zip(whole, dtypes, strict=True)
        ]

    runs = [inputs_of(length) for length in ([7] if dynamic is None else [7, MAX_LENGTH, 4])]
    steps = []
    for _ in range(random.randint(3, 10)):
        count = len(steps) + 2
        step = random.choice(list(EXACT)), random.choice([count - 1, random.randrange(count)])
        step += random.randrange(count), random.randrange(8), random.randint(1, 3)
        try:
            if all(is_exact(evaluate([*steps, step], "none", *run)[0]) for run in runs):
                steps.append(step)
        except (RuntimeError, IndexError, NotImplementedError):
            continue
    assume(len(steps) > 1)
    last, device = random.choice(list(INEXACT)), random.choice(list(DEVICES))
    note(f"{shape=} {dynamic=} {dtypes=} {steps=} {last=} {device=}")

    model = Function(lambda *inputs: evaluate(steps, last, *inputs))
    length = {} if dynamic is None else {dynamic: torch.export.Dim("n", min=4, max=MAX_LENGTH)}
    try:
        traced = torch.export.export(model, tuple(runs[0]), dynamic_shapes=((length, length),))
    except (torch._dynamo.exc.UserError, RuntimeError):
        assume(False)  # PyTorch itself cannot keep this graph dynamic.
    report = vulkan_backend.export(traced, None, tmp_path / "m.pte")
    assert not report.cpu_operators
    for fusion in ("", "unfused"):
        with load(tmp_path / "m.pte", f"{DEVICES[device]},{fusion}") as program:
            for run in runs:
                assert_matches(program.run(*run), model(*run))
