# Sourced by the other scripts, from the repository's root. Creates .venv, makes sure that there is
# a Vulkan device, and selects both. Each step is skipped once it is done.

# Installs those of the named Debian packages that are missing.
apt_install() {
    local missing=() package sudo=()
    if ! command -v apt-get >/dev/null; then
        echo "error: install your system's equivalent of these Debian packages: $*" >&2
        return 1
    fi
    for package in "$@"; do
        [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed" ]] ||
            missing+=("$package")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    [[ $(id -u) == 0 ]] || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

create_environment() {
    local python=${PYTHON:-python3} wanted
    wanted=$(cat pyproject.toml constraints.txt <(pwd) | cksum)
    if [[ $(cat .venv/installed 2>/dev/null) != "$wanted" ]]; then
        if [[ ! -x .venv/bin/pip ]]; then
            if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
                echo "error: vkpte needs Python 3.11 or newer; set PYTHON to its path" >&2
                return 1
            fi
            "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
            "$python" -m venv .venv
        fi
        echo "Installing vkpte and its dependencies into .venv; this takes a few minutes" >&2
        local pip=(.venv/bin/python -m pip install --quiet --disable-pip-version-check)
        # First and by itself, or another package's looser requirement picks the newest torch.
        "${pip[@]}" "$(grep '^torch==' constraints.txt)"
        "${pip[@]}" --constraint constraints.txt --editable '.[dev]'
        echo "$wanted" >.venv/installed
    fi
    export PATH=$PWD/.venv/bin:$PATH
}

# Debian's lavapipe is old, and several times slower than the one on conda-forge.
prefer_new_lavapipe() {
    local manifests='.driver/share/vulkan/icd.d/lvp_icd*.json' manifest
    if ! compgen -G "$manifests" >/dev/null && command -v micromamba >/dev/null; then
        echo "Installing Mesa 26's lavapipe into .driver" >&2
        micromamba create --yes --quiet --prefix "$PWD/.driver" --override-channels \
            --channel conda-forge 'mesa-lavapipe=26' >/dev/null ||
            echo "note: Mesa 26 could not be installed; using the system's lavapipe" >&2
    fi
    if manifest=$(compgen -G "$manifests") &&
        VK_ICD_FILENAMES=$PWD/$manifest vkpte devices >/dev/null 2>&1; then
        export VK_ICD_FILENAMES=$PWD/$manifest
    fi
}

# Installs a version of conda-forge's validation layer in a folder. It fails without micromamba.
install_validation_layer() {
    local version=$1 prefix=$2 library=libVkLayer_khronos_validation.so
    [[ ! -f $prefix/layer/validation.json ]] || return 0
    command -v micromamba >/dev/null || return 1
    micromamba create --yes --quiet --prefix "$prefix" --override-channels \
        --channel conda-forge "vulkan-validation-layers=$version" >/dev/null || return 1
    mkdir -p "$prefix/layer"
    sed "s#\"$library\"#\"../lib/$library\"#" \
        "$prefix"/share/vulkan/explicit_layer.d/*validation.json >"$prefix/layer/validation.json"
}

# Debian's layer predates cooperative matrices, which would then go untested. Versions after 1.3.290
# need a newer C++ library than the one that torch and numpy load, so only one test uses the current
# layer, in a process of its own.
prefer_new_validation_layer() {
    [[ ${VK_ICD_FILENAMES:-} == "$PWD"/.driver/* ]] || return 0
    if install_validation_layer 1.3.290 "$PWD/.driver/validation"; then
        export VK_LAYER_PATH=$PWD/.driver/validation/layer
    fi
    if install_validation_layer 1.4.341 "$PWD/.driver/current-validation"; then
        export VKPTE_CURRENT_LAYER=$PWD/.driver/current-validation
    fi
}

select_driver() {
    local devices
    if ! devices=$(vkpte devices --json 2>/dev/null); then
        apt_install libvulkan1 mesa-vulkan-drivers
        devices=$(vkpte devices --json)
    fi
    # A real GPU, or a driver that the user chose, is left alone.
    if [[ -z ${VK_ICD_FILENAMES:-}${VK_DRIVER_FILES:-} ]] &&
        [[ $(grep -m1 '"kind"' <<<"$devices") == *software* ]]; then
        prefer_new_lavapipe
    fi
}

create_environment
select_driver
