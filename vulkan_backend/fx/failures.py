"""Words a library's failure in terms of the model: its layer, and the operator that it wrote."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import Interpreter, Node

from serialization.errors import ExportError, VkpteError, first_line
from vulkan_backend.fx import nodes

_UNDECIDED = re.compile(r"Could not (guard on|extract specialized integer from) data-dependent.*")
_DATA_SYMBOL = re.compile(r"\bz?uf?\d+\b")

DEPENDS_ON_DATA = (
    "a branch or a size depends on a tensor's values; use torch.where or torch.cond, or bound the "
    "number with torch._check"
)


def cause_of(error: BaseException) -> str:
    """The first line of its message, without torch's names for the numbers that come from data."""
    return _DATA_SYMBOL.sub("<data>", _UNDECIDED.sub(DEPENDS_ON_DATA, first_line(error)))


def written_call(node: Node) -> str:
    """The operator that was traced and that this node is a piece of, and its place."""
    source = nodes.first_source(node)
    return f"{source.target if source else nodes.operator_name(node)} in {nodes.origin(node)}"


def called_function(error: BaseException) -> str:
    """The torch function that the model's code had called when tracing failed, or ""."""
    found = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if nodes.is_model_code(frame.f_code.co_filename):
            found = ""
        elif frame.f_code.co_name == "__torch_function__" and not found:
            function = frame.f_locals.get("func")
            found = torch.overrides.resolve_name(function) or getattr(function, "__name__", "")
    return found


@contextmanager
def export_step(action: str) -> Iterator[None]:
    """Turns a library's error into one that says "cannot <action>"."""
    try:
        yield
    except (VkpteError, MemoryError):
        raise
    except Exception as error:
        node = _running_node(error)
        place = f", at {written_call(node)}" if node else ""
        raise ExportError(f"cannot {action}{place}: {cause_of(error)}") from error


def _running_node(error: BaseException | None) -> Node | None:
    """The innermost call of the model that one of torch's interpreters was running."""
    if error is None:
        return None
    found = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Interpreter.run.__code__:
            node = frame.f_locals.get("node")
            found = node if node and node.meta.get("stack_trace") else found
    return _running_node(error.__cause__) or found
