#!/usr/bin/env bash
# Sets everything up, then exports a pretrained model and runs it on Vulkan.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
exec python examples/semantic_search.py "$@"
