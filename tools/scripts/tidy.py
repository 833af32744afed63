"""Runs clang-tidy, on all cores, over the translation units that compile the given files.

tidy.py CLANG_TIDY BUILD_FOLDER FILE...

Parsing LibTorch is most of its time, so the files that a target compiles in groups are checked as
one. Their private names must therefore differ within the target, and not just within a folder.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def units_of(build: Path, files: set[Path]) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    units = {Path(command["file"]) for command in commands}
    groups = {unit for unit in units if unit.parent.name == "Unity"}
    wanted = {group for group in groups if any(f'"{file}"' in group.read_text() for file in files)}
    joined = []
    for folder in sorted({group.parent for group in wanted}):
        # clang-tidy gives it the flags of its neighbours.
        joined.append(folder / "joined_cxx.cxx")
        texts = [group.read_text() for group in sorted(wanted) if group.parent == folder]
        joined[-1].write_text("".join(texts))
    return joined + sorted(units & files)


def main() -> int:
    tool, build = sys.argv[1], Path(sys.argv[2])
    files = {Path(name).resolve() for name in sys.argv[3:]}

    def check(unit: Path) -> bool:
        command = [tool, "--quiet", "--config-file=.clang-tidy", "-p", str(build), str(unit)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        print(result.stdout if result.stdout or not result.returncode else result.stderr, end="")
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(check, units_of(build, files)))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} translation units are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
