"""Compiles the pipelines that a GPU's profile picks with Mesa's compiler for that GPU.

    python benchmarks/compilers.py --device adreno-750 [--json] [--keep FOLDER] [FILE...]

No GPU is needed: the driver runs over a kernel driver that does nothing. The first use unpacks
Debian sid's Mesa into the --keep folder, and installs nothing. Mali's driver is built only for
arm64, and runs under qemu.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from listings import summary
from mesa_drivers import DEVICES, command_on

from runtime_shim.compiler.compilation import compile_graph
from runtime_shim.compiler.launch import ShaderLaunch
from runtime_shim.compiler.planner import DeviceProfile
from runtime_shim.debugging.calls import delegate_graphs
from runtime_shim.debugging.footprint import graph_maker
from runtime_shim.limits import Limits, forced
from runtime_shim.player.device.features import FeatureChain
from runtime_shim.player.device.native import vk
from runtime_shim.player.device.physical import choose
from runtime_shim.player.device.pipelines import Pipelines
from serialization.model import Model, find_method
from serialization.plan import Pipeline

HEAD_SIZES = 64, 128
WEIGHT_TYPES = "fp32", "bf16", "fp16", "int8", "int4", "int4+fp16"
ROWS = 1, 2, 8, 32, 64, 512
"""Of a language model's input: one step, a few, and prompts."""
SLOTS = 1024
_STATISTICS_AND_LISTINGS = 0xC0  # VK_PIPELINE_CREATE_CAPTURE_..._BIT_KHR


def export_models(folder: Path) -> None:
    """With random weights, since only the shapes matter. Files that are there are kept."""
    if (folder / "minilm.pte").exists():  # It is the last.
        return
    import torch
    import transformers

    import vulkan_backend
    from vkpte.causal import export_causal

    for at, kind in enumerate(WEIGHT_TYPES):
        # Attention depends on the head size and the precision, and products on the weights.
        for size in (
            HEAD_SIZES if kind in ("fp32", "fp16", "int4") else [HEAD_SIZES[at % len(HEAD_SIZES)]]
        ):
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
        ids = torch.ones(1, 128, dtype=torch.int64)
        vulkan_backend.export(transformers.BertModel(config).eval(), (ids, ids.clone()), path)


def launches_of(path: Path, limits: Limits) -> Iterator[tuple[Pipeline, ShaderLaunch, int]]:
    """A method that decodes is compiled for each of `ROWS`, and any other at its largest."""
    with Model(path) as model:
        for name in model.program.methods:
            graph_of = graph_maker(model)
            for position, source in delegate_graphs(model, find_method(model, name)).items():
                graph = graph_of(source, position)
                largest = graph.largest_inputs()
                most = largest[0].shape[-1]
                for rows in dict.fromkeys(min(n, most) for n in ROWS) if graph.states else [most]:
                    shapes = ([rows if n == most else n for n in each.shape] for each in largest)
                    sizes = graph.sizes_of([np.broadcast_to(0, s) for s in shapes], SLOTS)
                    made = compile_graph(graph, DeviceProfile(limits, int8_activations=True), sizes)
                    for dispatch, launch in zip(made.plan.dispatches, made.launches, strict=True):
                        yield made.plan.pipelines[dispatch.pipeline], launch, rows


class Compiler:
    """The driver's compiler, with what it says of each pipeline."""

    def __init__(self) -> None:
        physical = choose(None)
        self.name, self.limits = physical.info.name, forced(physical.limits)
        features = FeatureChain(self.limits.features)
        reports = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(
            pNext=features.head, pipelineExecutableInfo=1
        )
        queue = vk.VkDeviceQueueCreateInfo(
            queueFamilyIndex=physical.queue_family, pQueuePriorities=[1.0]
        )
        extensions = [*features.extensions, "VK_KHR_pipeline_executable_properties"]
        info = vk.VkDeviceCreateInfo(
            pNext=reports, pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        self._device = vk.vkCreateDevice(physical.handle, info, None)
        self._pipelines = Pipelines(self._device, "compilers", _STATISTICS_AND_LISTINGS)

    def report(self, pipeline: Pipeline) -> tuple[dict[str, float], str]:
        """Its statistics by name, and its listing in the GPU's own instructions."""
        info = vk.VkPipelineExecutableInfoKHR(pipeline=self._pipelines.get(pipeline).handle)
        statistics = {}
        for each in self._query(info, "Statistic"):
            value = getattr(each.value, ("b32", "i64", "u64", "f64")[each.format])
            statistics[vk.ffi.string(each.name).decode()] = value
        texts = [vk.ffi.new("char[]", 1 << 23) for _ in self._query(info, "InternalRepresentation")]
        room = [{"dataSize": len(text), "pData": text} for text in texts]
        self._query(info, "InternalRepresentation", room)
        return statistics, vk.ffi.string(texts[-1]).decode(errors="replace") if texts else ""

    def _query(self, info: Any, kind: str, fields: list[dict[str, Any]] | None = None) -> Any:
        name = f"vkGetPipelineExecutable{kind}sKHR"
        function = vk.ffi.cast(
            f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(self._device, name.encode())
        )
        count, pointer = vk.ffi.new("uint32_t*"), vk.ffi.addressof(info)
        function(self._device, pointer, count, vk.ffi.NULL)
        blank = {"sType": getattr(vk, f"VkPipelineExecutable{kind}KHR")().sType}
        records = [blank | each for each in fields or [{}] * count[0]]
        array = vk.ffi.new(f"VkPipelineExecutable{kind}KHR[]", records)
        function(self._device, pointer, count, array)
        return array


def compiled(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    compiler, rows = Compiler(), dict[Pipeline, dict[str, Any]]()
    for path in options.files or sorted(folder.glob("*.pte")):
        for pipeline, launch, length in launches_of(path, compiler.limits):
            if pipeline not in rows and pipeline.shader.startswith(options.shader):
                statistics, listing = compiler.report(pipeline)
                (folder / f"{options.device}-{len(rows)}.txt").write_text(listing)
                rows[pipeline] = {
                    "model": path.stem,
                    "rows": length,
                    "shader": pipeline.shader,
                    **summary(DEVICES[options.device].driver, statistics, listing),
                    "operands": {n: t.storage.encoding.name for n, t in launch.operands.items()},
                    "constants": dict(launch.constants),
                    "statistics": statistics,
                }
    profile = compiler.limits.profile.name
    return {"device": compiler.name, "profile": profile, "pipelines": list(rows.values())}


def show(result: dict[str, Any]) -> None:
    print(f"{result['device']}, with the profile {result['profile']}")
    print(f"{'':6}{'Model':21}Rows  {'Shader':22}Registers  Spills  Occupancy  For a multiply-add")
    for number, row in enumerate(result["pipelines"]):
        loop = row["hot_loop"]
        each = (
            f"{loop['instructions'] / loop['multiply_adds']:.2f}" if loop["multiply_adds"] else ""
        )
        print(
            f"{number:4}  {row['model']:21}{row['rows']:4}  {row['shader']:22}{row['registers']:9}"
            f"{row['spills']:8}{row['occupancy']:11.2f}{each:>20}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="compile these .pte files instead")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--shader", default="", help="only shaders whose names start so")
    parser.add_argument("--keep", type=Path, help="a folder for the drivers, models and listings")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        result = compiled(options, options.inside)
        print(json.dumps(result, indent=1)) if options.json else show(result)
        sys.stdout.flush()
        os._exit(0)  # Some drivers do not survive their own teardown without a kernel driver.
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if not options.files:
            export_models(folder)
        command, environment = command_on(options.device, folder / "drivers")
        arguments = [*command, *sys.argv, "--inside", str(folder)]
        sys.exit(subprocess.run(arguments, env=environment, check=False).returncode)


if __name__ == "__main__":
    main()
