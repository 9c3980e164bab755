"""The export table, against torch, the runtime and its page in the docs."""

from pathlib import Path

import torch
import torchao.quantization  # noqa: F401 - registers its operators.
from executorch.backends.vulkan.op_registry import vulkan_supported_ops

from runtime_shim.compiler.operators import OPERATORS as IMPLEMENTED
from serialization.operator_table import ENTRIES, OPERATORS, family
from serialization.stock.operators import GPU_OPERATORS
from serialization.vk.operator_names import RANDOM, canonical_name
from tests import vision  # noqa: F401 - registers its operators.
from vulkan_backend import operator_docs


def test_the_docs_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text() == operator_docs.render(), "see the comment at the top of the page"


def test_every_name_is_a_torch_operator():
    for name in (name for name, operator in OPERATORS.items() if operator.family != "Size"):
        namespace, base, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), base).overloads(), name


def test_no_operator_is_in_two_rows():
    assert [entry.name for entry in ENTRIES] == list(OPERATORS)


def test_the_runtime_implements_every_operator():
    written = {RANDOM if family(name) == "Random" else name for name in OPERATORS}
    assert sorted(set(map(canonical_name, written)) - set(IMPLEMENTED)) == []


def test_the_runtime_has_no_aten_operator_that_no_exporter_writes():
    stock = {getattr(op, "__name__", op) for op in vulkan_supported_ops} | GPU_OPERATORS
    unwritten = set(IMPLEMENTED) - set(OPERATORS) - stock
    # The stock exporter passes these checks through without listing them.
    checks = ["aten._assert_scalar.default", "aten.sym_constrain_range_for_size.default"]
    assert sorted(name for name in unwritten if name.startswith("aten.")) == checks


def test_every_name_that_the_stock_exporter_writes_is_known_or_listed_as_absent():
    names = {getattr(op, "__name__", op) for op in vulkan_supported_ops} - {"getitem"}
    names = {name.replace("::", ".") + (".default" if "::" in name else "") for name in names}
    names -= {"scalar_tensor.default"}  # ExecuTorch 1.6 writes it with "aten." in front.
    # These serve training, which vkpte does not do.
    absent = "adamw_step fused_ce linear_dW linear_q4gsw_backward q4gsw_requant"
    assert sorted(names - set(IMPLEMENTED)) == [f"et_vk.{name}.default" for name in absent.split()]
