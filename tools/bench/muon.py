"""Times a step of Muon alone: PyTorch's under FSDP2, and ours."""

import math
import statistics
import sys
from contextlib import ExitStack

from checkpoints import ROUNDS, spread
from contender import Shape, start

RIVAL = "FSDP2 with torch.optim.Muon"
ROWS = {
    RIVAL: ("FSDP2", "muon"),
    "libfsdp": ("libfsdp, Python", "muon"),
    "libfsdp, matrices kept whole": ("libfsdp, Python", "muon-whole"),
}


def compare_muon(name: str, shape: Shape, device: str, ranks: int) -> None:
    times: dict[str, list[float]] = {row: [] for row in ROWS}
    with ExitStack() as stack:
        contenders = {
            row: start(stack, library, shape, device, ranks, optimizer=optimizer)
            for row, (library, optimizer) in ROWS.items()
        }
        for contender in contenders.values():
            contender.ask("step")
        for _ in range(ROUNDS):
            answers = {row: contender.ask("update") for row, contender in contenders.items()}
            for row, (seconds, squares) in answers.items():
                times[row].append(seconds)
                if not math.isclose(sum(squares), sum(answers[RIVAL][1]), rel_tol=1e-4):
                    sys.exit(f"bench: the weights of {row} differ from those of {RIVAL}")
    print(f"\n| Muon's step, {name} | Seconds: median (range) | Speed |\n|---|---|---|")
    for row, rounds in times.items():
        speed = statistics.median(times[RIVAL]) / statistics.median(rounds)
        print(f"| {row} | {spread(rounds)} | {speed:.2f}x |", flush=True)
