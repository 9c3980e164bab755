"""The table of what the doctor checks, by family of kernels. Most sizes are awkward on purpose."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkpte.doctor import elements, products, rows
from vkpte.doctor.case import Case

HALF = np.float16


@dataclass(frozen=True)
class Task:
    family: str
    name: str
    build: Callable[..., None]
    arguments: tuple[Any, ...] = ()
    topic: str = ""
    """Of the tasks with one topic, each variant runs the first that it can."""

    def case(self, seed: int) -> Case:
        case = Case(seed)
        self.build(case, *self.arguments)
        return case


def _linears() -> list[Task]:
    """The first of each weight type has whole and partial tiles for every variant."""
    tasks = []
    for weights in products.WEIGHT_TYPES:
        dtypes = (HALF, np.float32) if weights == "float16" else (np.float32, HALF)
        for dtype in dtypes[:1] if weights in ("float32", "bfloat16") else dtypes:
            for count, depth in (133, 160), (5, 1056), (1, 1056):
                name = f"linear, {count}x{depth} {np.dtype(dtype)} by {weights}"
                arguments = count, 139, depth, weights, dtype
                tasks.append(Task("products", name, products.linear, arguments, weights))
    # Every variant runs a format with two planes. The checks of siblings have the other widths.
    for weights, topic in ("4-bit blocks", ""), ("5-bit blocks", "blocks"):
        for count, depth in (133, 160), (1, 1056):
            name = f"linear, {count}x{depth} by {weights}"
            tasks.append(
                Task("products", name, products.linear, (count, 139, depth, weights), topic)
            )
    return tasks


_OTHERS: dict[str, list[tuple[Any, ...]]] = {
    "elementwise": [
        *((name, elements.function, name) for name in elements.FUNCTIONS),
        ("pow", elements.power),
        ("whole quotients", elements.whole_quotients),
        ("integer division", elements.integer_division),
        ("chain", elements.gate, 13, 77),
    ],
    "stores": [
        ("float16", elements.narrowing, 13, 77),
        ("float16, transposed", elements.narrowing, 13, 77, True),
        ("float16 chain", elements.gate, 13, 77, HALF),
    ],
    "indexing": [
        ("gather", elements.lookup, 99, 13),
        ("int4 table", products.table, 37, 96, "int4"),
        ("table in blocks", products.table, 37, 96, "5-bit blocks"),
        ("scatter", elements.scatter_add, 7, 999),
        ("float16 scatter", elements.scatter_add, 99, 199, HALF),
        ("cache write", elements.cache_write),
        ("float16 cache write", elements.cache_write, HALF),
    ],
    "rows": [
        ("softmax, short rows", rows.softmax, 99, 13),
        ("softmax", rows.softmax, 5, 777),
        ("softmax, one long row", rows.softmax, 1, 150_001),
        ("softmax of columns", rows.softmax, 5001, 3, np.float32, 0),
        ("float16 softmax", rows.softmax, 5, 777, HALF),
        ("layer norm", rows.layer_norm, 5, 777),
        ("RMS norm", rows.rms_norm, 1, 2048),
    ],
    "reductions": [
        ("sum of rows", rows.total, 5, 777),
        ("sum of columns", rows.total, 777, 5, 0),
        ("sum of one long row", rows.total, 1, 150_001),
        ("argmax", rows.argmax, 3, 5001),
        ("cumsum", rows.running_sum, 3, 5001),
        ("cumsum of floats", rows.running_float_sum, 3, 5001),
        ("cumprod", rows.running_product, 3, 601),
        ("sort", rows.largest, 3, 777, None),
        ("topk", rows.largest, 2, 20_001, 40),
        ("max pool", rows.max_pool, 13, 11),
        ("roi_align", rows.regions, 13),
    ],
    "sequences": [
        ("Fourier transform", rows.fourier, 3, 840),
        ("GRU", rows.gated_steps, 3, 37),
        ("linear systems", rows.linear_systems, 3, 7),
        ("random numbers", rows.random_numbers, 777),
    ],
    "attention": [
        ("causal", rows.attention, 4, 77, 64, True),
        ("with a bias", rows.attention, 2, 45, 40, False),
        ("float16 causal", rows.attention, 4, 77, 64, True, HALF),
        ("window, cap and sinks", rows.windowed_attention, 4, 19, 99, 32),
        ("prefill", rows.cached_attention, 4, 37, 99, 64),
        ("decode", rows.cached_attention, 4, 1, 99, 64),
        ("decode, long context", rows.cached_attention, 4, 1, 4099, 128),
        ("float16 decode", rows.cached_attention, 4, 1, 999, 64, HALF),
    ],
}

CHECKS = [
    *(
        Task(family, name, build, tuple(arguments))
        for family, lines in _OTHERS.items()
        for name, build, *arguments in lines
    ),
    *_linears(),
    Task("products", "long sums of one row", products.linear, (1, 21, 8224, "int4")),
    Task("products", "long sums", products.linear, (37, 21, 1056, "float32")),
    Task("products", "three linears of one row", products.sibling_linears, (1, 96)),
    Task("products", "three linears", products.sibling_linears, (37, 96)),
    Task("products", "three widths of one row", products.sibling_linears, (1, 96, (3, 6, 8))),
    Task("products", "three linears in blocks", products.sibling_linears, (37, 96, (4, 5, 5))),
    Task("products", "experts", products.routed_linear, (5, 37, 160, 3)),
    Task("products", "experts in blocks", products.routed_blocks, (5, 37, 160, 3)),
    Task("products", "batched, with an epilogue", products.batched_product, (3, 37, 21, 45), "bmm"),
    Task("products", "convolution", products.convolution, (32, 15), "convolution"),
    Task("products", "strided convolution", products.convolution, (13, 15, 2)),
    Task("products", "depthwise convolution", products.convolution, (21, 9, 1, True), "depthwise"),
]
FAMILIES = list(dict.fromkeys(task.family for task in CHECKS))
