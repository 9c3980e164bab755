"""The export table, against torch, the runtime and its page in the docs."""

from pathlib import Path

import torch
import torchao.quantization  # noqa: F401 - registers its operators.

from vulkan_backend import operator_docs
from vulkan_backend.operators import OPERATORS


def test_the_docs_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text() == operator_docs.render(), "see the comment at the top of the page"


def test_every_name_is_a_torch_operator():
    for name in (name for name, operator in OPERATORS.items() if operator.family != "Size"):
        namespace, base, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), base).overloads(), name


def test_the_runtime_implements_every_operator():
    from runtime_shim.operators import OPERATORS as implemented

    assert sorted(set(OPERATORS) - set(implemented)) == []
