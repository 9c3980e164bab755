"""Renders docs/operators.md from the operator table: `python -m vulkan_backend.operator_docs`."""

from collections import defaultdict

from serialization.operator_table import OPERATORS
from serialization.vk.operator_names import short_name
from vulkan_backend.fx.nodes import dtype_name
from vulkan_backend.fx.support import DTYPES, MAX_ELEMENTS, MAX_PIVOTS, MAX_RANK

_PAGE = """\
# Operators

<!-- Generated: python -m vulkan_backend.operator_docs > docs/operators.md -->

Export puts these {count} operators on the GPU. It decomposes other operators into them where it
can: einsum, instance norm, complex arithmetic and bicubic upsampling, for example. What is
left runs on the CPU, and the [export report](export.md) gives the reason.

| Family | Operators (`aten.` and `.default` are left out) |
|---|---|
{families}

## Limits

A call stays on the CPU unless all of its tensors meet these limits:

- The dtype is one of {dtypes}.
  float64 [stays on the host](export.md#dtypes) up to a product or a convolution.
- The rank is at most {rank}, and there are at most {elements:,} elements.
- A linear system has at most {pivots} rows.
- Every dynamic size has an upper bound. One that depends on data is
  [found on the host](export.md#what-else-works).

These forms also stay on the CPU:

| Operator | Reason |
|---|---|
{limits}

[Architecture](architecture.md#add-an-operator) says how to add an operator.
"""


def render() -> str:
    families = defaultdict(list)
    for name, operator in sorted(OPERATORS.items()):
        families[operator.family].append(_short(name))
    return _PAGE.format(
        count=len(OPERATORS),
        families="\n".join(
            f"| {f} | {', '.join(names)} |" for f, names in sorted(families.items())
        ),
        dtypes=", ".join(map(dtype_name, DTYPES)),
        rank=MAX_RANK,
        pivots=MAX_PIVOTS,
        elements=MAX_ELEMENTS,
        limits="\n".join(
            f"| {_short(name)} | {limit.reason} |"
            for name, operator in sorted(OPERATORS.items())
            for limit in operator.limits
        ),
    )


def _short(name: str) -> str:
    return f"`{short_name(name)}`"


if __name__ == "__main__":
    print(render(), end="")
