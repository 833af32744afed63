"""Times a step of a mixture of experts from Python, under FSDP2 and under libfsdp."""

import argparse
import math
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from contender import Shape, launch
from steps import Run, print_beside_the_first, take_turns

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
        labels = f"{name} | {arguments.ranks // expert_ranks} x {expert_ranks}"
        print_beside_the_first(labels, runs, arguments.device, lambda own, first: first / own)


def compare_experts(shapes: dict[str, Shape], arguments: argparse.Namespace) -> None:
    print(
        "\n| Shape | Data x expert ranks | Library | Step, ms: median (quartiles) |"
        " Speed over FSDP2 | Peak MiB a rank | Loss gap |\n" + "|---" * 7 + "|"
    )
    for name, shape in shapes.items():
        compare_one(name, shape, arguments)
