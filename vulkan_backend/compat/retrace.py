"""`run_decompositions`, without its fixed cost.

The public method patches and restores the kernels of about 900 composite operators on each call,
which is four fifths of a small model's export. Nearly all are patched to do what they do anyway.
Where torch lacks the private names that this takes, the public method is used after all.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export import exported_program as internals
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from vulkan_backend.compat.executorch_api import core_decompositions
from vulkan_backend.compat.versions import shortcut

_NEEDED = (
    "_decompose_exported_program",
    "_disable_prexisiting_fake_mode",
    "_override_composite_implicit_decomp",
    "_special_op_to_preserve_cia",
    "_split_decomp_table_to_cia_and_python_decomp",
)
_FIXED_ARGUMENTS = {"joint_loss_index": None, "decompose_custom_triton_ops": False}
_COPY_PASS = "_remove_unnecessary_copy_op_pass"

_python_dispatcher = shortcut("torch._dispatch.python", "enable_python_dispatcher")
_without_cpu_backends = shortcut("torch.export._trace", "_ignore_backend_decomps") or nullcontext
_is_composite = shortcut("torch._export.utils", "_is_cia_op")
_FunctionalMode = shortcut("torch._subclasses.functional_tensor", "FunctionalTensorMode")
_functionalize = shortcut("torch._subclasses.functional_tensor", "dispatch_functionalize")


def has_shortcut() -> bool:
    """Whether this torch has the private functions, and they take what they are given here."""
    if not _is_composite or not all(hasattr(internals, name) for name in _NEEDED):
        return False
    try:
        inspect.signature(internals._decompose_exported_program).bind(
            None, cia_to_decomp={}, python_decomp_table={}, **_FIXED_ARGUMENTS
        )
    except TypeError:
        return False
    return True


class Retracer:
    """Decomposes by `rules`: ExecuTorch's own, with `own_rules` added to them."""

    def __init__(self, own_rules: Mapping[Any, Any]) -> None:
        self._own = own_rules
        self.rules = dict(core_decompositions().items()) | dict(own_rules)

    @cached_property
    def _composite_rules(self) -> dict[Any, Any]:
        return internals._split_decomp_table_to_cia_and_python_decomp(dict(self.rules))[0]

    def retrace(
        self,
        program: ExportedProgram,
        called: Collection[Any],
        kept: Collection[Any],
        extra: Mapping[Any, Any],
    ) -> ExportedProgram:
        """Functionalise, and apply the rules and `extra` to all but the `kept` operators.

        `called` holds the operators that the program calls.
        """
        with mock.patch.object(internals, _COPY_PASS, drop_final_copies, create=True):
            if not has_shortcut():
                rules = {op: rule for op, rule in self.rules.items() if op not in kept}
                return program.run_decompositions(rules | dict(extra))
            patched, plain = self._tables(called, kept, extra)
            run = internals._disable_prexisiting_fake_mode(internals._decompose_exported_program)
            return run(
                program, cia_to_decomp=patched, python_decomp_table=plain, **_FIXED_ARGUMENTS
            )

    @contextmanager
    def tracing_calls(
        self, called: Collection[Any], kept: Collection[Any], extra: Mapping[Any, Any], mode: Any
    ) -> Iterator[Callable[[Callable[..., Any], list[Any]], GraphModule] | None]:
        """Gives a function that does the same for one call, on fake tensors of `mode`; or None if
        this torch cannot."""
        if not (has_shortcut() and _python_dispatcher and _FunctionalMode and _functionalize):
            yield None
            return
        patched, plain = self._tables(called, kept, extra)

        def trace(call: Callable[..., Any], examples: list[Any]) -> GraphModule:
            functional = _functionalize(call, _FunctionalMode(export=True))
            # As torch.export does. Choosing among the CPU's kernels would put guards on sizes.
            with mode, _python_dispatcher(), _without_cpu_backends():
                # Tracing tells its inputs apart as objects.
                own = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
                return make_fx(lambda *values: functional(*values), plain)(*own)

        with internals._override_composite_implicit_decomp(patched):
            yield trace

    def _tables(
        self, called: Collection[Any], kept: Collection[Any], extra: Mapping[Any, Any]
    ) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The rules for composite operators, and those for the others."""
        core, composite = self.rules, self._composite_rules
        patched = {
            op: internals._special_op_to_preserve_cia if op in kept else rule
            for op, rule in composite.items()
            if op in called or op in kept or op in self._own or op not in core
        }
        plain = {op: rule for op, rule in core.items() if op not in composite and op not in kept}
        patched |= {op: rule for op, rule in extra.items() if _is_composite(op)}
        return patched, plain | {op: rule for op, rule in extra.items() if op not in patched}


def drop_final_copies(module: GraphModule, signature: Any) -> tuple[GraphModule, Any]:
    """Lets a buffer's new value be what was copied into it, where that is the same tensor.

    torch's own pass does so even if the copy casts or broadcasts. It also lets one node be the new
    value of two buffers, which its verifier then refuses.
    """
    results = module.graph.output_node()
    with module._set_replace_hook(signature.get_replace_hook()):
        for node in results.all_input_nodes:
            updates = signature.buffers_to_mutate | signature.parameters_to_mutate
            if node.name not in updates or node.target is not torch.ops.aten.copy.default:
                continue
            source = node.args[1]
            before: Any = source.meta.get("val") if isinstance(source, Node) else source
            after = node.meta["val"]
            same = isinstance(before, torch.Tensor) and before.dtype == after.dtype
            if same and str(before.shape) == str(after.shape) and source.name not in updates:
                node.replace_all_uses_with(source)
                module.graph.erase_node(node)
    module.recompile()
    return module, signature
