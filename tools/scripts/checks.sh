# The checks that need another build or another machine. Sourced by tools/dev.

# Runs a command whose threads don't preempt one another on waking. With more ranks than cores,
# Gloo's thread would otherwise spin on a lock whose holder it has just displaced.
unhurried() {
  if chrt --batch 0 true 2>/dev/null; then chrt --batch 0 "$@"; else "$@"; fi
}

# The newest LibTorch that we support and the oldest, as CMake has them.
supported_torch() { sed -n "s/^set(FSDP_TORCH_$1 \(.*\))/\1.0/p" "$root/cmake/FindLibTorch.cmake"; }

# versions [VERSION...]: builds everything against pip's CUDA builds, and runs the CPU suite on each.
versions() {
  (($#)) || set -- "$(supported_torch OLDEST)" "$(supported_torch NEWEST)"
  command -v nvcc >/dev/null || die "the CUDA Toolkit is needed to link the NCCL path"
  for version in "$@"; do
    note "LibTorch $version"
    FSDP_TORCH=pip==$version "$root/tools/dev" test -C Full --exclude-regex 'waits'
  done
}

sanitize() {
  local flags='-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1'
  flags+=' -DNDEBUG' # As in LibTorch's own build: at::RecordFunction has another layout without it.
  FSDP_VARIANT=sanitize
  cmake_arguments=(-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$flags")
  build fsdp-run logic-tests rank-tests
  export UBSAN_OPTIONS=print_stacktrace=1 LSAN_OPTIONS="suppressions='$root/tools/scripts/leaks.supp'"
  exec ctest --test-dir "$build_dir" --output-on-failure --no-tests=error \
    --tests-regex 'logic|ranks-[14]|sim-null-work|fuzz' "$@"
}

# fuzz [ROUNDS [SEED]]
fuzz() {
  FSDP_FUZZ_ROUNDS=${1:-20000} FSDP_FUZZ_SEED=${2:-$RANDOM}
  export FSDP_FUZZ_ROUNDS FSDP_FUZZ_SEED
  note "$FSDP_FUZZ_ROUNDS rounds on each of 2 ranks, with the seed $FSDP_FUZZ_SEED"
  sanitize --tests-regex fuzz
}

# soak [SEED]: the long runs of what the tests do briefly. The seed is for the faults.
soak() {
  provide_python_packages
  need_python
  build all
  export CUDA_VISIBLE_DEVICES= FSDP_PYTHON=$python PYTHONDONTWRITEBYTECODE=1
  note "the scheduler alone, on 100,008 steps of up to 64 ranks"
  FSDP_TEST_SEEDS=8334 logic-tests '[random]'
  note "1,000 random programs on 4 ranks, and 200 on 3"
  FSDP_TEST_SEEDS=1000 unhurried fsdp-run -n 4 rank-tests '[generated]'
  FSDP_TEST_SEEDS=200 unhurried fsdp-run -n 3 rank-tests '[generated]'
  note "50 faults in a job on two hosts"
  "$python" "$root/test/programs/soak.py" 50 "${1:-$RANDOM}"
}

# fsdp2_tests SOURCE [OPTION...]: tools/upstream/fsdp2_tests.py has the options.
fsdp2_tests() {
  set_up
  need_python
  local folder=$cache/upstream-$flavor package=expecttest==0.3.0 # PyTorch's harness imports it.
  if [[ $(cat "$folder/.packages" 2>/dev/null) != "$package" ]]; then
    note "installing $package with pip, in $folder"
    rm -rf "$folder"
    "$python" -m pip install --quiet --root-user-action ignore --no-deps --target "$folder" "$package" >&2
    echo "$package" >"$folder/.packages"
  fi
  build fsdp-python
  export PYTHONPATH=$PYTHONPATH:$folder PYTHONDONTWRITEBYTECODE=1
  unhurried "$python" "$root/tools/upstream/fsdp2_tests.py" "$@"
}

# Copies the small libraries to build/carry, for a machine with no network.
pack_tools() {
  find_tools
  [[ -d $tools_prefix/include/catch2 ]] || die "packing takes Catch2 from conda, and there is no conda client"
  rm -rf "$root/build/carry"
  mkdir -p "$root/build/carry"
  (cd "$tools_prefix" && cp -rL --parents include/{catch2,CLI,nlohmann,xxhash.h} lib/cmake/Catch2 \
    share/cmake/{CLI11,nlohmann_json} \
    lib/lib{Catch2*.so.*,stdc++.so.6} "$root/build/carry")
  strip --strip-debug "$root/build/carry/lib/libstdc++.so.6"
  note "take build/carry along with the source"
}

# gpu_check [--rehearse] [pack|build|STEP...]: tools/gpu/check.py has the steps, and runs all by default.
gpu_check() {
  local targets=(fsdp-run rank-tests probe train-gpt train-llama bench-worker fsdp-python)
  if [[ ${1:-} == pack ]]; then
    pack_tools
    return
  elif [[ ${1:-} == --rehearse ]]; then
    export FSDP_TEST_DEVICE=sim
    targets+=(test-device-python)
    shift
  elif (($(gpu_count) == 0)); then
    die "nvidia-smi shows no GPU. To try the steps on the test device, pass --rehearse."
  else
    export FSDP_TEST_DEVICE=cuda
    FSDP_TORCH=${FSDP_TORCH:-python3}
    cmake_arguments=(-DFSDP_CUDA=ON)
  fi
  [[ ! -d $root/build/carry || -n $(conda_client) ]] || FSDP_TOOLS=${FSDP_TOOLS:-$root/build/carry}
  set_up
  need_python
  # A machine with no network must have them already.
  "$python" -c 'import importlib.util as u, sys
sys.exit(not all(map(u.find_spec, ["pytest", "transformers", "peft"])))' || provide_python_packages
  build "${targets[@]}"
  [[ $* != build ]] || return 0
  export FSDP_BUILD_DIR=$build_dir PYTHONDONTWRITEBYTECODE=1
  unhurried "$python" "$root/tools/gpu/check.py" --seconds $((SECONDS < 480 ? 540 - SECONDS : 60)) "$@"
}
