"""Starts ranks on the GPUs that FSDP_TEST_DEVICE names: "cuda", or "sim" for the test device."""

import os
import subprocess
from pathlib import Path

KIND = os.environ["FSDP_TEST_DEVICE"]
BUILD = Path(os.environ["FSDP_BUILD_DIR"])


def count() -> int:
    if KIND == "sim":
        return int(os.environ.get("FSDP_TEST_GPUS", "4"))
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    return subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).count("GPU ")


def as_rank(program: list[object], ranks: int) -> list[str]:
    """The command that a launcher runs for each rank. With too few GPUs, all share the first."""
    variables = {"FSDP_BACKEND": "nccl", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables["USE_HUB_KERNELS"] = "NO"  # On a GPU, `transformers` would download some.
    if KIND == "sim":
        variables["LD_PRELOAD"] = str(BUILD / "lib/libtest-device.so")
        variables["PYTHONPATH"] = f"{BUILD / 'sim'}:{os.environ.get('PYTHONPATH', '')}"
    shell = []
    if ranks > count():
        # NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
        variables |= {"CUDA_VISIBLE_DEVICES": first, "FSDP_TEST_GPUS": "1", "NCCL_IB_DISABLE": "1"}
        shell = ["sh", "-c", 'NCCL_HOSTID=host-$RANK exec "$@"', "sh"]
    settings = [f"{name}={value}" for name, value in variables.items()]
    return [*shell, "env", *settings, *map(str, program)]


def as_job(program: list[object], ranks: int) -> list[str]:
    return ["fsdp-run", "-n", str(ranks), *as_rank(program, ranks)]
