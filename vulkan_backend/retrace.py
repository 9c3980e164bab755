"""`run_decompositions`, without its fixed cost.

The public method patches and restores the kernels of about 900 composite operators on each call,
which is four fifths of a small model's export. Nearly all are patched to do what they do anyway.
"""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from torch.export import ExportedProgram
from torch.export import exported_program as internals

from vulkan_backend import nodes
from vulkan_backend.decomposition_rules import RULES
from vulkan_backend.executorch_api import core_decompositions


@cache
def core_rules() -> dict[Any, Any]:
    return dict(core_decompositions().items()) | RULES


@cache
def _composite_rules() -> dict[Any, Any]:
    return internals._split_decomp_table_to_cia_and_python_decomp(dict(core_rules()))[0]


def retrace(
    program: ExportedProgram, kept: Collection[Any], extra: Mapping[Any, Any]
) -> ExportedProgram:
    """Functionalise, and apply the core rules and `extra` to all but the `kept` operators."""
    core, composite = core_rules(), _composite_rules()
    called = set(map(nodes.overload, nodes.all_calls(program.graph_module)))
    patched = {
        op: internals._special_op_to_preserve_cia if op in kept else rule
        for op, rule in composite.items()
        if op in called or op in kept or op in RULES or op not in core
    }
    plain = {op: rule for op, rule in core.items() if op not in composite and op not in kept}
    decompose = internals._disable_prexisiting_fake_mode(internals._decompose_exported_program)
    return decompose(
        program,
        cia_to_decomp=patched,
        python_decomp_table=plain | dict(extra),
        joint_loss_index=None,
        decompose_custom_triton_ops=False,
    )
