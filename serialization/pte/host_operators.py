"""Which CPU operators a file may call, for export and the runtime to agree on."""

import re

TORCH_NAMESPACES = "aten", "quantized_decomposed", "torchao", "llama"
"""The runtime borrows these kernels from torch. Any other is its own, or a user's function."""

LOOP_START, LOOP_END = "vkpte::loop_start.out", "vkpte::loop_end.out"

OWN_FUNCTIONS = "torchvision::nms", "vkpte::solve", "vkpte::cholesky"
"""Outside those namespaces, the operators that the runtime has a function for."""

# These look like tensor operators, but reach files, raw storage or unchecked memory.
_UNSAFE = re.compile(
    r"file|unsafe|storage|^_?(set|resize|reshape_alias|test|sparse|foreach|nested)"
)
_PLAIN_TYPE = re.compile(
    r"((Optional|List)\[)*"
    r"(Tensor|int|SymInt|float|bool|str|number|complex|Device|Generator)\]*"
)


def is_tensor_operator(base: str, arguments: list[str], returns: list[str]) -> bool:
    """Whether a torch operator of this name and these types only computes tensors from tensors."""
    return (
        not _UNSAFE.search(base)
        and all(map(_PLAIN_TYPE.fullmatch, arguments))
        and all(kind in ("Tensor", "List[Tensor]") for kind in returns)
    )
