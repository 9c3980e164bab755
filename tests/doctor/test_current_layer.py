"""The doctor runs every kernel, so it can show them all to a current validation layer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import runtime_shim.compiler.shaders
from runtime_shim.compiler.kernels.variants import VARIANTS

LAYER = os.environ.get("VKPTE_CURRENT_LAYER", "")


@pytest.mark.skipif(not LAYER, reason="scripts/test.sh installs the current layer, with Mesa 26")
def test_a_current_layer_is_silent_on_every_variant_and_shader():
    environment = os.environ | {
        "VK_LAYER_PATH": str(Path(LAYER, "layer")),
        # Otherwise numpy loads the system's C++ library, which is too old for the layer.
        "LD_PRELOAD": str(Path(LAYER, "lib", "libstdc++.so.6")),
    }
    command = [sys.executable, "-m", "vkpte", "doctor", "--no-speed", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["host"]["validation_layer"].startswith("1.4.")
    assert report["validation"] == []
    assert [check for check in report["checks"] if check["fault"]] == []

    features = {None, *report["limits"]["features"]}
    offered = {name for name, variant in VARIANTS.items() if variant.feature in features}
    assert {name for check in report["checks"] for name in check["variants"]} == offered
    lacking = {VARIANTS[name].shader for name in VARIANTS.keys() - offered}
    shaders = {name for check in report["checks"] for name in check["shaders"]}
    shipped = {
        path.stem
        for path in Path(runtime_shim.compiler.shaders.__file__).parent.glob("spirv/*.spv")
    }
    assert shaders == shipped - lacking - {"multiply_add", "subgroup_trial"}  # No model uses these.
