"""Times a step of a mixture of experts from Python, under FSDP2 and under libfsdp."""

import argparse
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from contender import MEBIBYTE, Shape, launch
from steps import LOSS_TOLERANCE, Run, take_turns

LIBRARIES = {"FSDP2": "fsdp2", "libfsdp, Python": "libfsdp"}


def compare_one(name: str, shape: Shape, arguments: argparse.Namespace) -> None:
    expert_ranks = math.gcd(arguments.ranks, 2)
    sizes = expert_ranks, shape.width, shape.blocks, shape.tokens, shape.batch
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runs = {}
        for row, library in LIBRARIES.items():
            worker = [sys.executable, str(Path(__file__).with_name("moe_worker.py"))]
            command = [*worker, f"{folder}/{library}", library, arguments.device, *map(str, sizes)]
            runs[row] = Run(launch(stack, row, command, arguments.ranks))
        take_turns(list(runs.values()), shape, arguments.steps)
        for row, run in runs.items():
            low, _, high = statistics.quantiles(run.seconds, method="inclusive")
            on_cpu = arguments.device == "cpu"
            peak = run.contender.own_peak_bytes() if on_cpu else run.contender.peak_bytes
            gap = max(abs(a - b) for a, b in zip(run.losses, runs["FSDP2"].losses, strict=True))
            print(
                f"| {name} | {arguments.ranks // expert_ranks} x {expert_ranks} | {row} | "
                f"{run.median * 1e3:.1f} ({low * 1e3:.1f}-{high * 1e3:.1f}) | "
                f"{runs['FSDP2'].median / run.median:.2f}x | {peak / MEBIBYTE:.0f} | {gap:.0e} |",
                flush=True,
            )
            if not gap <= LOSS_TOLERANCE:
                sys.exit(f"bench: the libraries' losses differ by more than {LOSS_TOLERANCE}")


def compare_experts(shapes: dict[str, Shape], arguments: argparse.Namespace) -> None:
    print(
        "\n| Shape | Data x expert ranks | Library | Step, ms: median (quartiles) |"
        " Speed over FSDP2 | Peak MiB a rank | Loss gap |\n" + "|---" * 7 + "|"
    )
    for name, shape in shapes.items():
        compare_one(name, shape, arguments)
