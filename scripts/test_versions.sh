#!/usr/bin/env bash
# Installs vkpte as a user would, beside one release of ExecuTorch and its torch, and runs the
# README's example and the export tests on what was installed. It needs a Vulkan driver.
#
#   scripts/test_versions.sh 1.5|1.6 [wheel|git] [arguments for pytest]
#
# `git` installs the last commit. The environment is made anew, unless VENV names one to keep.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD source=${2:-wheel}

case "${1:-} $source" in
"1.5 wheel" | "1.5 git") pair=(executorch==1.5.1 torch==2.13.0) ;;
"1.6 wheel" | "1.6 git") pair=(executorch==1.6.0 torch==2.15.0) ;;
*)
    echo "usage: $0 1.5|1.6 [wheel|git] [arguments for pytest]" >&2
    exit 2
    ;;
esac
shift $(($# < 2 ? $# : 2))
[[ $# -gt 0 ]] || set -- tests/export tests/runtime/test_other_delegates.py \
    tests/debugging/test_etdump.py 'tests/packaging/test_manual.py::test_a_pages_python_runs_from_top_to_bottom[README.md]'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
venv=$(realpath -m "${VENV:-$work/venv}")
[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/python" -m pip --quiet --disable-pip-version-check)
unset PYTHONPATH

# Building leaves files behind, so it gets a copy.
mkdir "$work/source" "$work/run"
cp -r serialization runtime_shim vulkan_backend vkpte pyproject.toml setup.py README.md "$work/source"
cp -r tests docs examples pyproject.toml README.md "$work/run"
cd "$work/run"
if [[ $source == git ]]; then
    package="vkpte[export] @ git+file://localhost$root"
else
    "${pip[@]}" wheel --no-deps --wheel-dir "$work" "$work/source"
    package=$(echo "$work"/vkpte-*.whl)[export]
fi
"${pip[@]}" uninstall --yes vkpte 2>/dev/null
"${pip[@]}" install "${pair[@]}" "$package" hypothesis pytest
"$venv/bin/python" -m pytest -q "$@"
