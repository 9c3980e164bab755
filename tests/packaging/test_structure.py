"""The rules of the source tree that import-linter cannot state."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = "serialization", "runtime_shim", "vulkan_backend", "vkpte"

PRIVATE_IMPORT = re.compile(r"executorch\b|torch(ao)?\b.*\.(_[a-z]|experimental\b)")
PRIVATE_NAME = re.compile(r"_[a-z]")
# torch's symbolic shapes and fake tensors have internals without an underscore.
INTERNALS = re.compile(r"\.(shape_env|fake_mode|node\.(expr|hint))$")
# The first belongs to transformers, and the others to Python's named tuples.
NOT_TORCH = {"_attn_implementation", "_asdict", "_replace", "_fields"}


def modules(*packages):
    paths = sorted(path for package in packages for path in (ROOT / package).rglob("*.py"))
    return {path.relative_to(ROOT): path.read_text() for path in paths}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (item.name for item in names if PRIVATE_IMPORT.match(item.name))
            case ast.ImportFrom(module, names):
                yield from filter(PRIVATE_IMPORT.match, (f"{module}.{item.name}" for item in names))
            case ast.Attribute(owner, name):
                # An operator's name, such as `aten._to_copy`, is part of the file format.
                is_own = re.fullmatch(r"self|cls|(torch\.ops\.)?aten", ast.unparse(owner))
                is_private = PRIVATE_NAME.match(name) and name not in NOT_TORCH and not is_own
                if is_private or INTERNALS.search(ast.unparse(node)):
                    yield ast.unparse(node)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                if PRIVATE_NAME.match(name) and name not in NOT_TORCH:
                    yield ast.unparse(node)


def test_only_compat_uses_what_is_private_in_torch_and_executorch():
    found = [
        f"{path}: {use}"
        for path, source in modules("vulkan_backend", "vkpte").items()
        if path.parent != Path("vulkan_backend/compat")
        for use in private_uses(source)
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils import _pytree",
        "import torch.fx.experimental.proxy_tensor",
        "from executorch.exir import to_edge",
        "torch._ops.OpOverload",
        "self.op._schema",
        "hasattr(op, '_schema')",
        "size.node.expr",
    ],
)
def test_a_private_use_is_noticed(source):
    assert list(private_uses(source))


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path, source in modules(*PACKAGES).items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
