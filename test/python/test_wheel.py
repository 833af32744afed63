"""Installs the Python package outside the checkout, and uses only that."""

import json
import os
import re
import shlex
import sys
import tarfile
from pathlib import Path

import pytest
from running import run

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

PACK = """
import os, sys, scikit_build_core.build
os.chdir(sys.argv[1])
scikit_build_core.build.build_sdist(sys.argv[2])
"""
BUILD = """
import sys, libfsdp
from torch.utils.cpp_extension import load
load("own", [sys.argv[1]], extra_cflags=["-std=c++20"], build_directory=sys.argv[2],
     extra_include_paths=libfsdp.include_paths(), extra_ldflags=libfsdp.link_flags())
"""
TRAIN = """
import os, sys, torch, libfsdp, own
torch.distributed.init_process_group(
    "gloo", "file://" + sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
model = libfsdp.fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.2)
for _ in range(20):
    optimizer.zero_grad()
    (loss := model(torch.ones(4)).square().mean()).backward()
    optimizer.step()
assert loss < 1e-6
before = libfsdp.init().stats()["reductions"]
assert own.step() == (4, 16)
assert libfsdp.init().stats()["reductions"] == before + 1
assert all(line.split()[-1].startswith(sys.argv[2])
           for line in open("/proc/self/maps") if line.rstrip().endswith("libfsdp.so"))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """With the flags of the build under test, and beside it, so that ccache has every object."""
    folder, build = tmp_path_factory.mktemp("site"), os.environ["FSDP_BUILD_DIR"]
    cache = Path(build, "CMakeCache.txt").read_text()
    shared = "CMAKE_CXX_COMPILER|CMAKE_CXX_FLAGS_RELEASE|CMAKE_CXX_COMPILER_LAUNCHER|FSDP_WERROR"
    flags = re.findall(rf"^({shared}):\w+=(.*)", cache, re.MULTILINE)
    options = [f"-Ccmake.define.{name}={value}" for name, value in flags]
    options += [f"-Cbuild-dir={build}-wheel", "--target", folder, "--no-deps", "--no-index"]
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation"]
    run(*pip, *options, ROOT, time_limit=900, CMAKE_BUILD_PARALLEL_LEVEL=str(os.cpu_count()))
    return folder


def test_the_source_package_has_every_source(tmp_path):
    run(sys.executable, "-c", PACK, ROOT, tmp_path)
    with tarfile.open(next(tmp_path.glob("libfsdp-*.tar.gz"))) as archive:
        packed = {ROOT / name.partition("/")[2] for name in archive.getnames()}
    folders = ["cmake", "csrc", "include", "python"]
    files = {p for folder in folders for p in (ROOT / folder).rglob("*") if p.is_file()}
    assert {path for path in files - packed if path.suffix != ".pyc"} == set()
    assert ROOT / "CMakeLists.txt" in packed
    assert not any(path.is_relative_to(ROOT / "build") for path in packed)


def test_the_wheel_trains_and_serves_a_users_extension(site, tmp_path):
    variables = {"PYTHONPATH": f"{site}:{tmp_path}", "GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "-c", BUILD, HERE / "extension.cpp", tmp_path, **variables)
    run("fsdp-run", "-n", 2, sys.executable, "-c", TRAIN, tmp_path / "store", site, **variables)
    assert (site / "libfsdp/py.typed").exists()


def test_cmake_finds_the_package_in_the_wheel(site, tmp_path, monkeypatch):
    monkeypatch.delenv("CMAKE_PREFIX_PATH", raising=False)
    program = "import libfsdp; print(libfsdp.cmake_prefix_path)"
    prefix = run(sys.executable, "-c", program, PYTHONPATH=str(site)).stdout.strip()
    run(
        "cmake",
        "-S",
        HERE.parent / "programs/consumer",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    assert (
        f"fsdp_DIR:PATH={site}/libfsdp/lib/cmake/fsdp" in (tmp_path / "CMakeCache.txt").read_text()
    )


def test_a_build_takes_its_headers_from_the_package_index(tmp_path, monkeypatch):
    """CMake is kept from finding installed ones, and from cloning any."""
    monkeypatch.delenv("CMAKE_PREFIX_PATH", raising=False)
    settings = {
        "FSDP_BUILD_PYTHON": "ON",
        "FSDP_BUILD_TOOLS": "OFF",
        "FSDP_BUILD_EXAMPLES": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "CMAKE_DISABLE_FIND_PACKAGE_nlohmann_json": "ON",
        "CMAKE_DISABLE_FIND_PACKAGE_Git": "ON",
        "FSDP_XXHASH_INCLUDE_DIR": "",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    }
    run("cmake", "-S", ROOT, "-B", tmp_path, *(f"-D{k}={v}" for k, v in settings.items()))
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    words = shlex.split(next(c["command"] for c in commands if c["file"].endswith("/layout.cpp")))
    (tmp_path / "use.cpp").write_text("#include <nlohmann/json_fwd.hpp>\n#include <xxhash.h>\n")
    headers = run(*words[: words.index("-o")], "-M", tmp_path / "use.cpp").stdout.split()
    used = [path for path in headers if path.endswith(("/json_fwd.hpp", "/xxhash.h"))]
    assert [path.startswith(str(tmp_path)) for path in used] == [True, True]
