"""The documented API as data: each name with its parameters, each command with its options."""

import enum
import importlib
import inspect
import json
import operator
import re

import typer.main

from vkpte.cli import app

# What the manual shows, by the module to import it from. A class has the members that it shows, and
# is pinned itself, with its constructor, only if it is also listed alone.
DOCUMENTED = {
    "serialization": """
        VkpteError DeviceError DeviceLostError DeviceMemoryError ExportError FileError FormatError
        InputError IntegrityError MissingDataError UnsupportedError""",
    "serialization.errors": "DeviceLostError DeviceMemoryError",
    "runtime_shim.ahead_of_time": "compile_model",
    "serialization.model": "Model Model.close",
    "runtime_shim": """
        load register_function register_shader ShaderWork StreamingNote
        Program.{methods,objects,replaceable,device,stats,signature,run,run_on_device,prepare}
        Program.{prepack,bind,reset,internals,close} DeviceArray.{size,numpy}
        Runtime Runtime.{get,load_program} Signature.{inputs,outputs}
        ValueSpec.{default,dtype,min_shape,name,shape}""",
    "runtime_shim.debugging": """
        capture predict_memory profile ETDumpRecorder ETDumpRecorder.{run,write}
        CallTime.{module,source} Capture.{outputs,replay,close}
        Footprint.{weights,activations,state,peak}
        Profile.{compile_seconds,prepack_seconds,gpu_seconds,setup,dispatches,shaders}""",
    "runtime_shim.generation": """
        Generator Generator.{context,settings,generate,stream,logits,set_adapter,text_of,close}
        Generator.{prepack,conversation,takes_images} Conversation.{generate,stream,save,close}
        Reply.{completion,content,reasoning,tool_calls,close}""",
    "vulkan_backend": """
        export optional register_operator VulkanPartitioner VulkanPartitioner.{partition,report}
        Calibration Calibration.{model,logits,progress}
        ExportReport.{notes,target,quantised,cost}""",
    "vkpte": "InputNote pipeline read_audio read_image",
    "vkpte.causal": "export_causal",
    "vkpte.debugging": """
        compare group_overlapping map_outputs Comparison.{first_divergence,quantisation_losses}
        Pair.{aot_handles,aot_output,runtime_handles,runtime_output}
        Row.{source,delegate,call,precision,shape,accumulated,own,reason}""",
    "vkpte.picture_prompts": "picture_prompt",
    "vkpte.seq2seq": "export_seq2seq",
    "vkpte.sources": "load_source Source.{inputs,dynamic_shapes,notes,samples,embedder,module}",
    "vkpte.speech": "transcribe",
    "vkpte.tasks": "TaskPipeline.{task,program,close}",
}

# Each of these has its upgrade step in CHANGELOG.md.
CHANGED = {
    ("runtime_shim.generation.Generator.generate", "*max_tokens=256"): "*max_tokens=None",
    ("runtime_shim.generation.Generator.stream", "*max_tokens=256"): "*max_tokens=None",
    ("vkpte generate", "*--max-tokens=256"): "*--max-tokens=None",
}


def describe():
    found = dict(_commands("vkpte", typer.main.get_command(app)))
    for module, names in DOCUMENTED.items():
        for owner, members in re.findall(r"(\w+)(?:\.\{?([\w,]+))?", names):
            for name in [f"{owner}.{each}" for each in members.split(",")] if members else [owner]:
                value = operator.attrgetter(name)(importlib.import_module(module))
                found[f"{module}.{name}"] = _parameters(value)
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
