import os
from pathlib import Path

from running import run

HERE = Path(__file__).parent


def test_an_outside_project_builds_against_the_installation(tmp_path, monkeypatch):
    monkeypatch.delenv("CMAKE_PREFIX_PATH", raising=False)
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("cmake", "--install", os.environ["FSDP_BUILD_DIR"], "--prefix", prefix)
    run("cmake", "-S", HERE / "consumer", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    assert "step 300" in run(prefix / "bin/fsdp-run", "-n", 2, build / "consumer").stdout
    libraries = run("ldd", build / "consumer").stdout
    assert libraries.index("libfsdp") < libraries.index("libtorch_cpu")


def test_an_unsupported_libtorch_fails_at_configure_time(tmp_path):
    for version in ["2.10.0", "3.0.0"]:
        torch = tmp_path / version / "share/cmake/Torch"
        torch.mkdir(parents=True)
        (torch / "TorchConfig.cmake").touch()
        (torch / "TorchConfigVersion.cmake").write_text(f'set(PACKAGE_VERSION "{version}")\n')
        result = run("cmake", "-S", HERE.parents[1], "-B", torch, f"-DTorch_DIR={torch}", status=1)
        assert "supports LibTorch 2.11 to" in " ".join(result.stderr.split())
