"""Compiles the GPU pipelines of real models with AMD's compiler, and reports what it made of them.

It needs Mesa's RADV driver (Debian: mesa-vulkan-drivers) and no GPU: RADV can pretend to be a
Radeon RX 6800, which compiles pipelines and cannot run them.
"""

import argparse
import contextlib
import dataclasses
import glob
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime_shim.compiler.compilation import compile_graph
from runtime_shim.compiler.launch import ShaderLaunch
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.debugging.calls import delegate_graphs
from runtime_shim.debugging.footprint import TYPICAL, graph_maker
from runtime_shim.limits import Limits, forced
from runtime_shim.player.device.features import FeatureChain, offered
from runtime_shim.player.device.instance import instance
from runtime_shim.player.device.native import vk
from runtime_shim.player.device.pipelines import Pipelines
from serialization.model import Model, find_method
from serialization.plan import Pipeline
from serialization.vk.graph import VkTensor

HEAD_SIZES = 64, 96, 128, 256
WEIGHT_TYPES = "fp32", "bf16", "fp16", "int8", "int4", "int4+fp16"
CHUNK = 128
LENGTHS = 1, 2, 8, 32, CHUNK
"""Of a language model's input: one step, a few, and parts of a prompt."""

_MULTIPLY_ADD = re.compile(r"v_(pk_)?(fma|mad|mac|dot)\w*_(f32|f16|i8|i32_i8)")
_VECTOR = ("v_", "ds_", "buffer_", "global_", "scratch_")
"""Arithmetic, and the loads and stores that each lane makes."""


def export_models(folder: Path) -> None:
    """With random weights, since only the shapes matter. Files that are there are kept."""
    import torch
    import transformers

    import vulkan_backend
    from vkpte.causal import export_causal

    for at, kind in enumerate(WEIGHT_TYPES):
        # Attention depends on the head size and the precision, and products on the weights.
        for size in HEAD_SIZES if kind in ("fp32", "fp16") else [HEAD_SIZES[at % len(HEAD_SIZES)]]:
            if (path := folder / f"llama-{size}-{kind}.pte").exists():
                continue
            config = transformers.LlamaConfig(
                num_hidden_layers=1,
                hidden_size=2048,
                intermediate_size=4096,
                num_attention_heads=8,
                num_key_value_heads=2,
                head_dim=size,
                vocab_size=1024,
            )
            model = transformers.LlamaForCausalLM(config).eval()
            options: dict[str, Any] = {"precision": "fp16"} if "fp16" in kind else {}
            options |= {"quantize": kind[:4]} if kind.startswith("int") else {}
            model = model.bfloat16() if kind == "bf16" else model
            export_causal(model, None, path, forward=False, **options)
    if not (path := folder / "resnet-50.pte").exists():
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
        vulkan_backend.export(model.eval(), (torch.randn(1, 3, 224, 224),), path)
    if not (path := folder / "minilm.pte").exists():
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=1, num_attention_heads=12, intermediate_size=1536
        )
        ids = torch.ones(1, CHUNK, dtype=torch.int64)
        vulkan_backend.export(transformers.BertModel(config).eval(), (ids, ids.clone()), path)


def launches_of(path: Path, limits: Limits) -> Iterator[tuple[Pipeline, ShaderLaunch]]:
    """A method that decodes is planned at several lengths, and any other at its largest."""
    with Model(path) as model:
        for name in model.program.methods:
            graph_of = graph_maker(model)
            for position, source in delegate_graphs(model, find_method(model, name)).items():
                graph = graph_of(source, position)
                values = [source.values[index] for index in source.input_ids]
                for length in LENGTHS if graph.states else [CHUNK]:
                    inputs = [
                        np.broadcast_to(0, [length if n == CHUNK else n for n in value.dims])
                        if isinstance(value, VkTensor)
                        else length
                        for value in values
                    ]
                    made = compile_graph(graph, DeviceProfile(limits), graph.sizes_of(inputs))
                    pipelines = (made.plan.pipelines[d.pipeline] for d in made.plan.dispatches)
                    yield from zip(pipelines, made.launches, strict=True)


def open_compiler() -> tuple[Pipelines, Limits]:
    manifests = glob.glob("/usr/share/vulkan/icd.d/radeon_icd*.json")
    if not manifests:
        sys.exit("error: Mesa's RADV driver is needed (Debian: apt install mesa-vulkan-drivers)")
    os.environ.pop("VK_DRIVER_FILES", None)
    os.environ["VK_ICD_FILENAMES"] = os.pathsep.join(manifests)
    os.environ |= {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaders,shaderstats,nocache"}
    physical = vk.vkEnumeratePhysicalDevices(instance().handle)[0]
    names = (e.extensionName for e in vk.vkEnumerateDeviceExtensionProperties(physical, None))
    limits = forced(dataclasses.replace(TYPICAL, **offered(physical, frozenset(names))._asdict()))
    features = FeatureChain(limits.features)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=0, pQueuePriorities=[1.0])
    info = vk.VkDeviceCreateInfo(
        pNext=features.head,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=sorted(features.extensions),
    )
    with tempfile.TemporaryFile() as log, _errors_to(log.fileno()):
        device = vk.vkCreateDevice(physical, info, None)
    return Pipelines(device, "amd-compiler"), limits


@contextlib.contextmanager
def _errors_to(descriptor: int) -> Iterator[None]:
    """RADV writes its listings to the process's standard error."""
    kept = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def listing_of(kernel: Pipeline, pipelines: Pipelines) -> str:
    with tempfile.TemporaryFile("w+") as log:
        with _errors_to(log.fileno()):
            pipelines.get(kernel)
        log.seek(0)
        return log.read()


def hot_loop(listing: str) -> Sequence[str]:
    """The vector instructions of the innermost loop with the most multiply-adds.

    A loop is everything from a label to the last branch back to it, whichever branches are taken.
    """
    lines = [line.split(";")[0].split() for line in listing.partition("disasm:")[2].splitlines()]
    lines = [words for words in lines if words]
    labels = {words[0][:-1]: at for at, words in enumerate(lines) if words[0].endswith(":")}
    ends = {
        labels[words[1]]: at
        for at, words in enumerate(lines)
        if "branch" in words[0] and labels.get(words[1], at) < at
    }
    loops = [
        [words[0] for words in lines[start:end] if words[0].startswith(_VECTOR)]
        for start, end in ends.items()
    ]
    return max(loops, key=lambda loop: (_multiply_adds(loop), -len(loop)), default=[])


def _multiply_adds(loop: Sequence[str]) -> int:
    return sum(bool(_MULTIPLY_ADD.match(name)) for name in loop)


def describe(launch: ShaderLaunch, listing: str) -> dict[str, Any]:
    stats = {name: int(n) for name, n in re.findall(r"^([A-Za-z ]+): (\d+)$", listing, re.M)}
    loop = hot_loop(listing)
    return {
        "shader": launch.shader,
        "registers": stats["VGPRs"],
        "spills": stats["Spilled VGPRs"] + stats["Spilled SGPRs"],
        "scratch_bytes": stats["Scratch size"],
        "subgroups_per_simd": stats["Subgroups per SIMD"],
        "loop_instructions": len(loop),
        "loop_multiply_adds": _multiply_adds(loop),
        "operands": {name: t.storage.encoding.name.lower() for name, t in launch.operands.items()},
        "constants": dict(launch.constants),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="compile these .pte files instead")
    parser.add_argument("--keep", type=Path, help="a folder for the models and their listings")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows: dict[Pipeline, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if not options.files:
            export_models(folder)
        pipelines, limits = open_compiler()
        for path in options.files or sorted(folder.glob("*.pte")):
            for kernel, launch in launches_of(path, limits):
                if kernel not in rows:
                    listing = listing_of(kernel, pipelines)
                    (folder / f"{len(rows)}.txt").write_text(listing)
                    rows[kernel] = {"model": path.stem, **describe(launch, listing)}
    if options.json:
        print(json.dumps({"device": "navi21", "pipelines": list(rows.values())}, indent=1))
        return
    print(
        "      Model                Shader               Registers  Spills  Multiply-adds in loop"
    )
    for number, row in enumerate(rows.values()):
        loop = f"{row['loop_multiply_adds']} of {row['loop_instructions']}"
        print(
            f"{number:4}  {row['model']:21}{row['shader']:21}{row['registers']:9}"
            f"{row['spills']:8}  {loop}"
        )


if __name__ == "__main__":
    main()
