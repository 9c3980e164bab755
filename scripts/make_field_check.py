"""Writes one file that checks a machine which has only Python and a Vulkan driver.

It holds field_check.py, vkpte, the base install's dependencies, and two models with random weights
and eager PyTorch's answers. Run it there as `python FILE`.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import vulkan_backend
from serialization import VkpteError
from serialization.io.atomic import atomic_write, check_target
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised

ROOT = Path(__file__).parents[1]
MOST_BYTES = 64 << 20
_PACKAGES = "serialization", "runtime_shim", "vkpte"
_DISTINCT_ROWS = 37  # A prime, so that no tile of a kernel is a multiple of it.
_PROMPT, _STEPS = 128, 8

# SmolLM2-135M's shapes. ResNet-50's are the default.
LLAMA = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
RESNET = {"num_labels": 1000}


def _compressible(model: Any) -> Any:
    """Each matrix repeats a few random rows, so full-sized models pack into a few megabytes."""
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.dim() > 1:
            rows = torch.randn(_DISTINCT_ROWS, *weight.shape[1:]) / weight[0].numel() ** 0.5
            weight.copy_(rows.bfloat16()[torch.arange(len(weight)) % _DISTINCT_ROWS])
    return model


def write_language_model(folder: Path) -> None:
    model = _compressible(transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)))
    ids = torch.randint(model.config.vocab_size, (_PROMPT + _STEPS,))
    options = {"max_context": 256, "forward": False, "quantize": "int4", "cache_precision": "fp32"}
    export_causal(model, None, folder / "language.pte", **options)
    logits = dequantised(model, "int4")(ids[None], use_cache=False).logits[0, _PROMPT - 1 :]
    np.savez(folder / "language.npz", ids=ids.numpy(), logits=logits.numpy())


def write_resnet(folder: Path) -> None:
    config = transformers.ResNetConfig(**RESNET)
    model = _compressible(transformers.ResNetForImageClassification(config))
    pixels = torch.randn(1, 3, 224, 224)
    vulkan_backend.export(model, (pixels,), folder / "resnet.pte")
    np.savez(folder / "resnet.npz", pixels=pixels.numpy(), logits=model(pixels).logits.numpy())


def install_dependencies(folder: Path, python: str, platforms: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--disable-pip-version-check", "--no-warn-conflicts", "--only-binary=:all:"]
    command += [f"--target={folder}", f"--python-version={python}"]
    command += [f"--platform={platform}" for platform in platforms]
    # pip judges a requirement's conditions by this machine, and so would miss what Windows needs.
    if subprocess.run([*command, *project["dependencies"], "colorama"]).returncode:
        sys.exit("error: pip could not fetch the dependencies for that Python and platform")
    record = folder / f"vkpte-{project['version']}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: vkpte\nVersion: {project['version']}\n")


def write_bundle(path: Path, python: str, platforms: list[str]) -> None:
    check_target(path)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install_dependencies(folder / "packages", python, platforms)
        write_language_model(folder)
        write_resnet(folder)
        (folder / "python").write_text(python)
        files = {file.relative_to(folder): file for file in folder.rglob("*")}
        ours = (file for package in _PACKAGES for file in (ROOT / package).rglob("*"))
        files |= {"packages" / file.relative_to(ROOT): file for file in ours}
        with atomic_write(path) as output, zipfile.ZipFile(output, "w") as archive:
            archive.write(ROOT / "scripts" / "field_check.py", "__main__.py")
            for inner, file in sorted(files.items()):
                if file.is_file() and file.suffix != ".pyc":
                    # Deflate is quicker, but cannot see as far back as a matrix's repeated rows.
                    how = zipfile.ZIP_LZMA if file.suffix == ".pte" else zipfile.ZIP_DEFLATED
                    archive.write(file, inner, how)
            if (size := output.tell()) > MOST_BYTES:
                sys.exit(f"error: the bundle would have {size:,} bytes, not under {MOST_BYTES:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="such as field-check.pyz")
    parser.add_argument(
        "--python-version",
        default="{}.{}".format(*sys.version_info),
        help="the other machine's, such as 3.12; default: this one's",
    )
    parser.add_argument(
        "--platform",
        action="append",
        default=[],
        help="its wheel tag, such as win_amd64; repeatable; default: this machine's",
    )
    options = parser.parse_args()
    try:
        write_bundle(options.output, options.python_version, options.platform)
    except VkpteError as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {options.output}: {options.output.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
