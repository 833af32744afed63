"""Times what a framework does around the step, from Python, under FSDP2 and under libfsdp."""

import math
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from checkpoints import ROUNDS, Times, remove, spread
from contender import Shape, start

NAMES = ["FSDP2", "libfsdp, Python"]


def compare_drop_in(name: str, shape: Shape, device: str, ranks: int) -> None:
    times: Times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch) / "saved"
        contenders = [start(stack, each, shape, device, ranks) for each in NAMES]
        tasks = {
            "dcp.save": f"save {folder}",
            "dcp.load": f"load {folder}",
            "whole weights, fp32": "stream float32",
            "whole weights, bf16": "stream bfloat16",
        }
        for contender in contenders:
            contender.ask_in_a_row("step", 2)
        for turn in range(-1, ROUNDS):
            figures = defaultdict(list)
            for contender in contenders[:: 1 if turn % 2 else -1]:
                remove(folder)
                for task, line in tasks.items():
                    seconds, by_rank = contender.ask(line)
                    times[task, contender.name] += [seconds] * (turn >= 0)
                    figures[task].append(sum(by_rank))
            for task, (one, other) in figures.items():
                if not math.isclose(one, other, rel_tol=1e-3):
                    sys.exit(f"bench: after {task}, the weights differ: {one} and {other}")
    print(
        f"\n{name}, from Python on {ranks} rank(s). Seconds: median (range).\n\n"
        "| | FSDP2 | libfsdp | Speed |\n" + "|---" * 4 + "|"
    )
    for task in tasks:
        theirs, ours = (times[task, each] for each in NAMES)
        speed = statistics.median(theirs) / statistics.median(ours)
        print(f"| {task} | {spread(theirs)} | {spread(ours)} | {speed:.2f}x |", flush=True)
