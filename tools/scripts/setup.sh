# Finds or installs LibTorch and the build tools, and builds. Sourced by tools/dev.

cache=${FSDP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/libfsdp}
default_torch=2.13.0
system_python=$(command -v python3 || echo python3) # Before any environment of ours is on PATH.

die() {
  echo "tools/dev: $*" >&2
  exit 2
}

note() { echo "tools/dev: $*" >&2; }

gpu_count() { { nvidia-smi --list-gpus 2>/dev/null || true; } | grep -c '^GPU' || true; }

conda_client() { command -v micromamba || command -v mamba || command -v conda || true; }

# provide conda|pip NAME PACKAGE...: makes the environment $cache/NAME, unless it has those packages.
provide() {
  local kind=$1 prefix=$cache/$2
  shift 2
  [[ $(cat "$prefix/.packages" 2>/dev/null) == "$*" ]] && return
  note "installing $* with $kind, in $prefix"
  mkdir -p "$cache"
  rm -rf "$prefix"
  if [[ $kind == conda ]]; then
    "$(conda_client)" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" >&2
  else
    "$system_python" -m venv "$prefix" || die "python3 with its venv module, or a conda client, is needed"
    "$prefix/bin/pip" install --quiet "$@" >&2
  fi
  echo "$*" >"$prefix/.packages"
}

use_python() {
  python=$1
  # Asking where torch is, without importing it, saves seconds in every run.
  torch_prefix=$("$python" -c 'import importlib.util as u, os
print(os.path.dirname(u.find_spec("torch").origin))' 2>/dev/null) || die "$python has no torch package"
  torch_prefix=$(cd -P "$torch_prefix/share/cmake" && cd ../.. && pwd)
}

# Sets torch_prefix, python (empty if this LibTorch has none) and flavor, which names the build.
find_torch() {
  local choice=${FSDP_TORCH:-}
  [[ -n $choice || -n $(conda_client) ]] || choice=pip==$default_torch
  python=
  if [[ -z $choice ]]; then
    local packages=("pytorch=$default_torch=cpu_mkl*")
    flavor=conda
    if (($(gpu_count) > 0)) || [[ -n ${CONDA_OVERRIDE_CUDA:-} ]]; then
      packages=("pytorch=$default_torch=cuda*" cuda-nvcc-impl cuda-libraries-dev cuda-nvtx-dev)
      flavor=conda-cuda
    elif [[ $(uname -m) != x86_64 ]]; then
      packages=("pytorch=$default_torch=cpu*")
    fi
    provide conda "torch-$flavor" python=3.12 safetensors "${packages[@]}"
    use_python "$cache/torch-$flavor/bin/python"
  elif [[ $choice == pip==* ]]; then
    flavor=pip-${choice#pip==}
    provide pip "torch-$flavor" "torch==${choice#pip==}" numpy safetensors
    use_python "$cache/torch-$flavor/bin/python"
  else
    if [[ -f $choice/share/cmake/Torch/TorchConfig.cmake ]]; then
      torch_prefix=$(cd "$choice" && pwd)
      [[ ! -x $torch_prefix/bin/python ]] || python=$torch_prefix/bin/python
    elif [[ ! -d $choice ]] && command -v "$choice" >/dev/null; then
      use_python "$(command -v "$choice")"
    else
      die "FSDP_TORCH is '$choice'; expected a folder that holds share/cmake/Torch, a Python, or pip==VERSION"
    fi
    flavor=own-$(cksum <<<"$torch_prefix" | cut -d' ' -f1)
  fi
}

need_python() {
  [[ -n $python ]] || die "this needs PyTorch for Python: set FSDP_TORCH to a Python that has it"
}

# provide_folder NAME PACKAGE... -- PACKAGE...: fills $cache/NAME-$flavor, unless it has those packages.
# The ones after `--` come without what they require, so that pip installs no other torch.
provide_folder() {
  local folder=$cache/$1-$flavor all=${*:2} resolved=()
  local install=("$python" -m pip install --quiet --root-user-action ignore --target "$folder")
  all=${all/-- /}
  [[ $(cat "$folder/.packages" 2>/dev/null) == "$all" ]] && return
  note "installing $all with pip, in $folder"
  rm -rf "$folder"
  shift
  while [[ $1 != -- ]]; do
    resolved+=("$1")
    shift
  done
  ((${#resolved[@]} == 0)) || "${install[@]}" --no-warn-conflicts "${resolved[@]}" >&2
  "${install[@]}" --no-deps --upgrade "${@:2}" >&2
  echo "$all" >"$folder/.packages"
}

# What the Python tests and the example need beside torch. It goes in folders of its own, since the
# Python may be the user's. The others have frameworks and models, with only what their tests import.
# Only the tests of imported models see the last, since `transformers` would import torchvision.
provide_python_packages() {
  set_up
  [[ -n $python ]] || return 0
  provide_folder python pytest transformers==5.27.1 scikit-build-core==1.2.1 psutil \
    -- peft==0.22.0 accelerate==1.16.0
  provide_folder frameworks -- lightning==2.6.6 lightning-utilities==0.15.3 torchmetrics==1.9.0 \
    torchtitan==0.2.2 torchdata==0.11.0 tyro==1.0.17 docstring-parser==0.18.0 typeguard==4.7.0
  provide_folder vision -- torchvision==0.28.0 timm==1.0.32 pillow
}

# The rival that PyTorch doesn't ship, and what draws the chart. The benchmark runs without them.
provide_bench_packages() {
  local folder=$cache/bench-$flavor install=("$python" -m pip install --quiet --root-user-action ignore)
  local packages=(matplotlib einops hjson msgpack py-cpuinfo pydantic) rival=deepspeed==0.20.3
  export PYTHONPATH=$PYTHONPATH:$folder
  [[ $(cat "$folder/.packages" 2>/dev/null) == "${packages[*]} $rival" ]] && return
  note "installing ${packages[*]} $rival with pip, in $folder"
  rm -rf "$folder"
  if "${install[@]}" --no-warn-conflicts --target "$folder" "${packages[@]}" >&2 &&
    DS_ACCELERATOR=cpu "${install[@]}" --no-deps --no-build-isolation --upgrade --target "$folder" "$rival" >&2; then
    echo "${packages[*]} $rival" >"$folder/.packages"
  fi
}

# Without conda, CMake looks for the small libraries on the system, and else downloads them.
find_tools() {
  command -v "${CXX:-c++}" >/dev/null || die "a C++20 compiler is needed: GCC 12 or later, or Clang 16"
  if [[ -n ${FSDP_TOOLS:-} ]]; then
    tools_prefix=$FSDP_TOOLS
  elif [[ -n $(conda_client) ]]; then
    provide conda tools-conda 'cmake>=3.25' ninja ccache pytest 'catch2=3' 'cli11=2' \
      'nlohmann_json=3' 'xxhash=0.8' 'libpng=1.6' libjpeg-turbo pillow
    tools_prefix=$cache/tools-conda
  else
    provide pip tools-pip 'cmake>=3.25' ninja pytest pillow
    tools_prefix=$cache/tools-pip
  fi
}

set_up() {
  [[ -z ${build_dir:-} ]] || return 0
  find_torch
  find_tools
  build_dir=$root/build/$flavor${FSDP_VARIANT:+-$FSDP_VARIANT}
  export PATH=$build_dir/bin:${python:+$(dirname "$python"):}$tools_prefix/bin:$PATH
  export CMAKE_PREFIX_PATH=$torch_prefix:$tools_prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export PYTHONPATH=$build_dir/python:$cache/python-$flavor:$cache/frameworks-$flavor${PYTHONPATH:+:$PYTHONPATH}
  export FSDP_TEST_VISION=$cache/vision-$flavor
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_PCH_EXTSUM=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# configure FOLDER [CMAKE ARGUMENTS...]: does nothing if the folder has been given these already.
configure() {
  local folder=$1
  shift
  local arguments=(-S "$root" -B "$folder" -DFSDP_BUILD_TESTS=ON -DFSDP_WERROR="${CI:-OFF}"
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DCMAKE_CXX_FLAGS_RELEASE='-O2 -DNDEBUG'
    -DTorch_DIR="$torch_prefix/share/cmake/Torch" -DFSDP_PYTHON="$python"
    -DFSDP_BUILD_PYTHON="${python:+ON}" -DPython_EXECUTABLE="$python"
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" "$@")
  ! command -v ninja >/dev/null || arguments+=(-G Ninja)
  [[ $(cat "$folder/.arguments" 2>/dev/null) == "${arguments[*]}" ]] && return
  mkdir -p "$folder"
  cmake "${arguments[@]}" >"$folder/configure.log" 2>&1 || {
    cat "$folder/configure.log" >&2
    die "CMake could not configure $folder"
  }
  echo "${arguments[*]}" >"$folder/.arguments"
}

cmake_arguments=()

build() {
  set_up
  configure "$build_dir" "${cmake_arguments[@]}"
  cmake --build "$build_dir" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@" >&2
}
