"""The public API as data: each name with its parameters, and each command with its options."""

import enum
import importlib
import inspect
import json

import typer.main

from vkpte.cli import app

MODULES = [
    "serialization",
    "runtime_shim",
    "runtime_shim.debugging",
    "runtime_shim.generation",
    "vulkan_backend",
    "vkpte",
    "vkpte.causal",
    "vkpte.debugging",
    "vkpte.seq2seq",
    "vkpte.speech",
    "vkpte.tasks",
]


# The manual also names these, in modules that are otherwise internal.
DOCUMENTED = {
    "serialization.errors": ["DeviceLostError", "DeviceMemoryError"],
    "serialization.inline_layout": ["write_inline"],
    "serialization.model": ["Model"],
    "vkpte.picture_prompts": ["picture_prompt"],
    "vkpte.sources": ["Source", "load_source"],
}


# Each of these has its upgrade step in CHANGELOG.md.
CHANGED = {
    ("runtime_shim.generation.Generator.generate", "*max_tokens=256"): "*max_tokens=None",
    ("runtime_shim.generation.Generator.stream", "*max_tokens=256"): "*max_tokens=None",
    ("vkpte generate", "*--max-tokens=256"): "*--max-tokens=None",
}


def describe():
    found = dict(_commands("vkpte", typer.main.get_command(app)))
    for module in map(importlib.import_module, [*MODULES, *DOCUMENTED]):
        for name in DOCUMENTED.get(module.__name__) or module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            found[label] = _parameters(value)
            members = vars(value) if inspect.isclass(value) else {}
            for member in (member for member in members if not member.startswith("_")):
                found[f"{label}.{member}"] = _parameters(getattr(value, member))
    return found


def as_json():
    lines = [f"{json.dumps(name)}: {json.dumps(items)}" for name, items in describe().items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def broken(promised, now):
    """Whether a call that suited `promised` could fail, or mean something else."""
    before, after = ([p for p in items if not p.startswith("*")] for items in (promised, now))
    return (
        not set(promised) <= set(now)
        or after[: len(before)] != before
        or any("=" not in added for added in set(now) - set(promised))
    )


def _parameters(value):
    """A star marks one that is not given by position."""
    is_python = inspect.isfunction(getattr(value, "__init__", None)) or inspect.isroutine(value)
    is_python &= not isinstance(value, enum.EnumType | enum.Enum)
    return [
        "*" * (p.kind > p.POSITIONAL_OR_KEYWORD)
        + p.name
        + ("" if p.default is p.empty else _default(p.default))
        for p in (inspect.signature(value).parameters.values() if is_python else ())
    ]


def _default(value):
    return f"={value!r}" if isinstance(value, int | float | str | tuple | None) else "=..."


def _commands(name, command):
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)
    yield (
        name,
        [
            "*" * flag.startswith("-") + flag + ("" if p.required else _default(p.default))
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
        ],
    )
