#!/usr/bin/env bash
# Sets everything up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
prefer_new_validation_layer
VKPTE_VALIDATE=1 vkpte devices >/dev/null 2>&1 || apt_install vulkan-validationlayers
hash glslc spirv-opt 2>/dev/null || apt_install glslc spirv-tools
hash cmake make cc c++ 2>/dev/null || apt_install cmake make g++
[[ -e /usr/include/vulkan/vulkan_core.h ]] || apt_install libvulkan-dev
hash javac 2>/dev/null || apt_install default-jdk-headless
vkpte devices
# In the folders' order: by default the doctor's one long test would start last, and run alone.
exec python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile \
    --no-loadscope-reorder "$@"
