"""Loads a .pt2 file, without letting it run code unless the user trusts it.

`torch.export.load` unpickles, loads compiled libraries, evaluates size expressions, and pastes the
file's names and guards into Python source. An ordinary program needs none of that freedom, so the
archive is first held to the few forms that `torch.export.save` writes for one.
"""

import ast
import json
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export.pt2_archive import PT2ArchiveReader

from serialization.errors import FileError, FormatError, InputError, first_line
from vkpte.files.file_kinds import mistaken_kind
from vulkan_backend.compat.archives import is_size_class, operator_name
from vulkan_backend.compat.quiet import quiet

_ONLY_TENSORS = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
_MEMBERS = re.compile(
    r"archive_(format|version)|byteorder|\.data/\w+|extra/.*|models/[\w.]+\.json"
    r"|data/(weights|constants|sample_inputs)/[\w.]+"
)
_NAME = re.compile(r"[\w .:/@+<=-]*")
"""With no bracket, quote or line end, a name can make no call wherever it is pasted."""
_QUOTED = re.compile(r"[^\"'\\\x00-\x1f]*")
_QUOTED_FIELDS = "parameter_name", "buffer_name", "tensor_constant_name", "fqn", "out_spec"
"""Module paths and outputs' names are pasted only between quotes, which they must not end."""
_SIZE_FUNCTIONS = re.compile(
    r"_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|and_|or_|xor"
    r"|eq|ne|[lg][et]|getitem)|math\.[a-z]\w*|torch\._?sym_\w+"
)
_CONTROL_FLOW = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph"),
    *("wrap_with_set_grad_enabled", "wrap_with_autocast", "flex_attention", "out_dtype"),
    *("auto_functionalized", "auto_functionalized_v2"),
}
_ACTING_OPERATORS = re.compile(
    r"aten::(from_file|save)|export::call_.*|(prim|debugprims|inductor|profiler|\w*c10d\w*)::.*"
)
"""These reach files, the network or Python functions."""
_GUARD_CALLS = re.compile(
    r"L\[.*\]((\.\w+)*)\.(size|stride|storage_offset)|math\.[a-z]\w*|torch\._?sym_\w+"
    r"|abs|max|min|round|int|float"
)
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.keyword),
    *(ast.Name, ast.Constant, ast.Call),
)


class _CouldRun(Exception):
    """Says which part of the file could run code."""


def load_program(path: Path, trust_code: bool) -> Any:
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    try:
        with quiet():
            return torch.export.load(path) if trust_code else _load_untrusted(path)
    except _CouldRun as error:
        raise InputError(
            f"{path} could run code, since it holds {error}; if you trust the file, give "
            "--trust-code, or trust_code=True to load_source"
        ) from None
    except Exception as error:
        cause = mistaken_kind(path) or first_line(error)
        raise FormatError(f"{path}: not a program from torch.export.save: {cause}") from error


def _load_untrusted(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if "version" in archive.namelist():
            raise _CouldRun("a program in the format of torch before 2.8")
    # torch's own reader, so that the members that are checked are those that are loaded.
    with PT2ArchiveReader(str(path)) as reader:
        reader.read_string("archive_version")
        for name in reader.get_file_names():
            if not _MEMBERS.fullmatch(name) or ".." in name:
                raise _CouldRun(f"the member {name!r:.80}")
            if name.startswith("models/"):
                _check_json(json.loads(reader.read_bytes(name)))
            elif name.startswith("data/") and name.endswith(".json"):
                _check_payloads(json.loads(reader.read_bytes(name)))
    try:
        with mock.patch.dict(os.environ, _ONLY_TENSORS):
            program = torch.export.load(path)
    except pickle.UnpicklingError:
        raise _CouldRun("a pickle of more than tensors") from None
    _check_keys(program.example_inputs)
    return program


def _check_payloads(content: dict[str, Any]) -> None:
    """Constants that are not tensors are unpickled without `torch.load`, and so with no limit."""
    for name, payload in content["config"].items():
        _check_name(name, _QUOTED)
        if not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
            raise _CouldRun(f"the pickled object {name!r:.80}")


def _check_json(value: Any, key: str = "", is_argument: bool = False) -> None:
    """`key` is the field that holds the value. A call's string arguments are only ever quoted."""
    if isinstance(value, list):
        for item in value:
            _check_json(item, key, is_argument)
    elif isinstance(value, dict):
        if key == "metadata" and all(isinstance(text, str) for text in value.values()):
            return  # Stack traces and module paths, which are only shown.
        if {"__enum__", "default_factory_module"} & value.keys():
            raise _CouldRun("a type of input or output that imports a module")
        is_call = key == "nodes" or (is_argument and key != "as_graph")
        for name, item in value.items():
            if key != "range_constraints":
                _check_name(name)
            else:
                _check_range_key(name)
            # The description of a structure nests, partly as JSON within its own strings.
            _check_json(item, key if key in ("in_spec", "out_spec") else name, is_call)
    elif isinstance(value, str):
        _check_string(value, key, is_argument)


def _check_string(text: str, key: str, is_argument: bool) -> None:
    if key == "expr_str":
        _check_size_expression(text)
    elif key == "guards_code":
        _check_guard(text)
    elif key in ("target", "as_operator"):
        _check_operator(text)
    elif key in ("in_spec", "out_spec") and text.startswith(("[", "{", '"')):
        _check_json(json.loads(text), key)
    elif key in _QUOTED_FIELDS:
        _check_name(text, _QUOTED)
    elif not (is_argument and key in ("as_string", "as_strings")):
        _check_name(text)


def _check_name(name: str, form: re.Pattern[str] = _NAME) -> None:
    if not form.fullmatch(name):
        raise _CouldRun(f"the name {name!r:.80}")


def _check_range_key(text: str) -> None:
    """A symbol, or a size that derives from one, such as `2*s0 + 1`."""
    if not re.fullmatch(r"[\w */+-]*", text):
        _check_size_expression(text)


def _check_keys(inputs: Any) -> None:
    """The keys of the example inputs are pasted into the guards."""
    if isinstance(inputs, dict):
        for key in inputs:
            _check_name(str(key))
        inputs = list(inputs.values())
    for item in inputs if isinstance(inputs, list | tuple) else ():
        _check_keys(item)


def _check_operator(name: str) -> None:
    if (
        _SIZE_FUNCTIONS.fullmatch(name)
        or name.removeprefix("torch.ops.higher_order.") in _CONTROL_FLOW
    ):
        return
    if re.fullmatch(r"torch\.ops\.\w+\.\w+\.\w+", name):
        try:
            found = operator_name(name)
        except AttributeError:
            raise ValueError(f"it calls {name}, which is not registered") from None
        if found and not _ACTING_OPERATORS.fullmatch(found):
            return
    raise _CouldRun(f"a call of {name!r:.80}")


def _check_size_expression(text: str) -> None:
    """sympy's classes applied to numbers and symbols. Most would evaluate a string argument."""
    literals = set()
    for node in ast.walk(ast.parse(text, mode="eval")):
        is_plain = isinstance(node, _ARITHMETIC)
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            is_plain = is_size_class(name)
            if name in ("Symbol", "Float"):
                literals.update(node.args[:1])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            is_plain = node in literals and bool(re.fullmatch(r"[\w.+-]+", str(node.value)))
        if not is_plain:
            raise _CouldRun(f"the size expression {text!r:.80}")


def _check_guard(text: str) -> None:
    """Arithmetic on the inputs' sizes, such as `L['x'].size()[0] % 4 == 0`."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        is_plain = isinstance(node, (*_ARITHMETIC, ast.Subscript, ast.Attribute))
        if isinstance(node, ast.Call):
            is_plain = bool(_GUARD_CALLS.fullmatch(ast.unparse(node.func)))
        elif isinstance(node, ast.Attribute):
            is_plain = not node.attr.startswith("__")
        elif isinstance(node, ast.Constant):
            is_plain = bool(_NAME.fullmatch(str(node.value)))
        if not is_plain or re.search(r'["#\\\n\r]', text):
            raise _CouldRun(f"the guard {text!r:.80}")
