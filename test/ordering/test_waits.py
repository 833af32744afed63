"""Takes each wait out of the engine in turn. The ordering checker must notice every time.

A copy of the library is built in which each wait has a number, and is skipped if FSDP_SKIP_WAIT
names it. So one build serves all, and a wait that is added later is tested without more ado. The
copy is loaded ahead of the real library, whose state module then calls into it.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["FSDP_BUILD_DIR"])
WAIT = re.compile(
    r"(\.|->)(wait(?:_on_host)?\([^()]*\)|(?<=order\.)(?:enter|leave|before_free)\([^()]*\));"
)
# Its waits are the host's, for CPU tensors.
NOT_ON_STREAMS = {"csrc/comm/control.cpp"}
SWITCH = """
#pragma once
#include <cstdlib>
namespace mutant {
template <typename Call> struct Site { int number; Call call; };
template <typename Target, typename Call> void operator|(Target&& target, Site<Call> site) {
  if (std::atoi(std::getenv("FSDP_SKIP_WAIT")) != site.number) site.call(target);
}
}
"""


def mutate():
    """Returns the files of the copy, and the places of the waits."""
    files, places = {"csrc/switch.h": SWITCH}, []
    for top in ["CMakeLists.txt", "cmake", "include", "csrc"]:
        for path in sorted(p for p in [ROOT / top, *(ROOT / top).rglob("*")] if p.is_file()):
            name, text = str(path.relative_to(ROOT)), path.read_text()

            def switched(match, name=name, text=text):
                if "return " in text[text.rfind("\n", 0, match.start()) : match.start()]:
                    return match[0]  # It fetches a hook's result; the wait itself is the bucket's.
                places.append(f"{name}:{text.count(chr(10), 0, match.start()) + 1}")
                call = f"[&](auto&& target) {{ target{match[1]}{match[2]}; }}"
                return f" | mutant::Site{{{len(places)}, {call}}};"

            if name.startswith("csrc/python/"):  # It is no part of the library.
                continue
            if name.startswith("csrc/state/"):  # It communicates only through meetings.
                assert not WAIT.search(text), name
                continue
            mutable = name.startswith("csrc") and name not in NOT_ON_STREAMS
            mutated = WAIT.sub(switched, text) if mutable else text
            files[name] = text if mutated == text else '#include "switch.h"\n' + mutated
    return files, places


FILES, PLACES = mutate()


@pytest.fixture(scope="module")
def library():
    source, build = BUILD / "mutant/source", BUILD / "mutant/build"
    for path in source.rglob("*"):
        if path.is_file() and str(path.relative_to(source)) not in FILES:
            path.unlink()
    for name, text in FILES.items():
        path = source / name
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    options = {
        "Torch_DIR": os.environ["FSDP_TORCH_DIR"],
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_NONE_POSTFIX": "-mutant",
        "FSDP_BUILD_TOOLS": "OFF",
        "FSDP_BUILD_EXAMPLES": "OFF",
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", source, "-B", build, *definitions], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", str(os.cpu_count())], check=True)
    return build / "lib/libfsdp-mutant.so"


def run_checker(library, skipped):
    variables = {
        "FSDP_SKIP_WAIT": str(skipped),
        "FSDP_TEST_WORLD": "checked",
    }
    rank = ["env", f"LD_PRELOAD={library}", BUILD / "bin/rank-tests", "[ordering]"]
    command = [BUILD / "bin/fsdp-run", "-n", "2", *rank]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )


def test_the_copy_passes_with_all_its_waits(library):
    assert len(PLACES) >= 16
    result = run_checker(library, 0)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("place", PLACES)
def test_the_checker_notices_a_missing_wait(library, place):
    result = run_checker(library, PLACES.index(place) + 1)
    assert "checker: unordered" in result.stderr, result.stdout + result.stderr
    assert result.returncode != 0
