# The format and static checks. Sourced by tools/dev.

# lint [--fix] [FILE...]: by default, every file that git tracks or would.
lint() {
  local fix=
  if [[ ${1:-} == --fix ]]; then
    fix=1
    shift
  fi
  set_up
  provide pip lint clang-format==23.1.3 clang-tidy==23.1.4 ruff==0.17.8 mypy==2.5.0
  local bin=$cache/lint/bin files=() file
  for file in "$@"; do files+=("$(realpath -e --relative-to="$root" "$file")"); done
  cd "$root"
  ((${#files[@]})) || mapfile -t files < <(git ls-files --cached --others --exclude-standard)

  local cpp=() sources=()
  for file in "${files[@]}"; do
    [[ -f $file && $file =~ \.(h|cpp)$ ]] || continue
    cpp+=("$file")
    [[ $file != *.cpp ]] || sources+=("$file")
  done
  if [[ -n $fix ]]; then
    ((${#cpp[@]} == 0)) || "$bin/clang-format" -i "${cpp[@]}"
    "$bin/ruff" format --quiet
    "$bin/ruff" check --quiet --fix
    "$bin/python" tools/scripts/reference.py
    return
  fi

  ((${#cpp[@]} == 0)) || "$bin/clang-format" --dry-run --Werror "${cpp[@]}"
  "$bin/ruff" format --check --quiet
  "$bin/ruff" check --quiet
  "$bin/python" tools/scripts/layers.py
  "$bin/python" tools/scripts/reference.py --check
  need_python
  provide_python_packages
  PYTHONPATH=$cache/python-$flavor "$bin/mypy" --python-executable "$python" --cache-dir "$build_dir/mypy"
  # Clang can't read GCC's precompiled headers, so it gets a configuration without them. And -Werror,
  # which CI turns on, would bring back as errors the warnings that .clang-tidy turns off.
  configure "$build_dir-lint" -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DFSDP_WERROR=OFF
  cmake "$build_dir-lint" >/dev/null 2>&1 # New files must reach the compilation database.
  "$python" tools/scripts/tidy.py "$bin/clang-tidy" "$build_dir-lint" "${sources[@]}"
}
