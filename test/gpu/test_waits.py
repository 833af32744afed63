"""Takes each wait out of the engine in turn. The test device must notice every time.

The files that have waits are compiled again, so that each wait has a number, and is skipped if
FSDP_SKIP_WAIT names it. So one build serves all, and a wait that is added later is tested without
more ado. The result is loaded ahead of the real library, which then calls into it.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["FSDP_BUILD_DIR"])
WAIT = re.compile(
    r"(\.|->)((?:wait(?:_on_host)?|before_free|(?<=streams\(\)\.)(?:enter|leave|finish_uploads))"
    r"\((?:[^()]|\(\))*\));"
)
# Their waits are the host's, for CPU tensors.
NOT_ON_STREAMS = {
    "csrc/comm/shm/two_level.cpp",
    "csrc/comm/transport/control.cpp",
    "csrc/compat/gloo.cpp",
    "csrc/state/peers.cpp",
}
SWITCH = """
#include <cstdlib>
namespace mutant {
template <typename Call> struct Site { int number; Call call; };
template <typename Target, typename Call> void operator|(Target&& target, Site<Call> site) {
  if (std::atoi(std::getenv("FSDP_SKIP_WAIT")) != site.number) site.call(target);
}
}
"""


def mutate():
    """Returns those files as one, and the places of the waits."""
    source, places = SWITCH, []
    for path in sorted(p for p in (ROOT / "csrc").rglob("*") if p.is_file()):
        name, text = str(path.relative_to(ROOT)), path.read_text()

        def switched(match, name=name, text=text):
            if "return " in text[text.rfind("\n", 0, match.start()) : match.start()]:
                return match[0]  # It fetches a hook's result; the wait itself is the bucket's.
            if text.startswith("  // Only on CPUs", match.end()):
                return match[0]
            places.append(f"{name}:{text.count(chr(10), 0, match.start()) + 1}")
            call = f"[&](auto&& target) {{ target{match[1]}{match[2]}; }}"
            return f" | mutant::Site{{{len(places)}, {call}}};"

        # The extension is no part of the library.
        if name.startswith("csrc/python/") or name in NOT_ON_STREAMS:
            continue
        if (mutated := WAIT.sub(switched, text)) != text:
            assert name.endswith(".cpp"), name
            source += f'#line 1 "{name}"\n{mutated}'
    return source, places


SOURCE, PLACES = mutate()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    # Any of the library's files that doesn't use its precompiled header.
    words = next(shlex.split(c["command"]) for c in commands if c["file"].endswith("/leaves.cpp"))
    compiler = [word for word in words[: words.index("-o")] if not word.startswith(("-W", "-O"))]
    folder = tmp_path_factory.mktemp("mutant")
    (folder / "mutant.cpp").write_text(SOURCE)
    subprocess.run([*compiler, "-shared", "mutant.cpp", "-o", "mutant.so"], cwd=folder, check=True)
    return folder / "mutant.so"


def run_checker(library, skipped, ranks):
    variables = {
        "FSDP_SKIP_WAIT": str(skipped),
        "FSDP_TEST_DEVICE": "sim",
    }
    rank = ["env", f"LD_PRELOAD={library}", BUILD / "bin/rank-tests", "[ordering]"]
    command = [BUILD / "bin/fsdp-run", "-n", str(ranks), *rank]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )


def test_the_copy_passes_with_all_its_waits(library):
    assert len(PLACES) >= 16
    for ranks in (2, 4):
        result = run_checker(library, 0, ranks)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("place", PLACES)
def test_the_checker_notices_a_missing_wait(library, place):
    result = run_checker(library, PLACES.index(place) + 1, 2)
    if result.returncode == 0:  # Some waits need a mesh of 2 x 2.
        result = run_checker(library, PLACES.index(place) + 1, 4)
    assert "checker: unordered" in result.stderr, result.stdout + result.stderr
    assert result.returncode != 0
