"""Times one GPT under libfsdp and under PyTorch's FSDP2, and checks that their results agree.

All contenders stay alive and take turns, a step each, so a noisy machine slows them alike.
"""

import argparse
import math
import statistics
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field

from capped import train_under_a_cap
from checkpoints import compare_checkpoints
from contender import MEBIBYTE, Contender, Shape, start

WARM_UP_STEPS = 3
LOSS_TOLERANCE = 1e-4

SHAPES = {
    "tiny": Shape(64, 48, 16, steps=40),
    "medium": Shape(512, 12, 128),
    "wide": Shape(1024, 12, 64, steps=12),
    "large": Shape(2048, 20, 1024, batch=2, steps=10),
    "smoke": Shape(32, 2, 8, steps=3),
}


@dataclass
class Run:
    contender: Contender
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    vote_seconds: list[float] = field(default_factory=list)
    votes: int = 0

    def step(self) -> None:
        seconds, losses = self.contender.ask("step")
        self.seconds.append(seconds)
        self.losses.append(statistics.fmean(losses))
        if self.contender.name == "libfsdp":
            seconds, (votes, *_) = self.contender.ask("vote")
            self.vote_seconds.append(seconds)
            self.votes = int(votes)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])


def measure(shape: Shape, arguments: argparse.Namespace) -> list[Run]:
    names = ["FSDP2", "libfsdp", "libfsdp, Python"] + ["unsharded"] * (arguments.ranks == 1)
    with ExitStack() as stack:
        runs = [Run(start(stack, name, shape, arguments.device, arguments.ranks)) for name in names]
        for _ in range(WARM_UP_STEPS + (arguments.steps or shape.steps)):
            for run in runs:
                run.step()
    return runs


def report(name: str, runs: list[Run]) -> bool:
    """Prints a row for each contender. Returns whether all losses agree with FSDP2's."""
    baseline = runs[0].contender
    agree = True
    for run in runs:
        low, _, high = statistics.quantiles(run.seconds[WARM_UP_STEPS:], method="inclusive")
        gaps = [abs(a - b) for a, b in zip(run.losses, runs[0].losses, strict=True)]
        agree &= all(math.isfinite(gap) and gap <= LOSS_TOLERANCE for gap in gaps)
        peak = run.contender.peak_bytes
        grown = peak - run.contender.start_bytes
        cells = [
            name,
            run.contender.name,
            f"{run.median * 1e3:.1f} ({low * 1e3:.1f}-{high * 1e3:.1f})",
            f"{runs[0].median / run.median:.2f}x",
            f"{peak / MEBIBYTE:.0f} ({peak / baseline.peak_bytes:.2f}x)",
            f"{grown / MEBIBYTE:.0f} ({grown / (baseline.peak_bytes - baseline.start_bytes):.2f}x)",
            f"{max(gaps):.0e}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    return agree


def compare_steps(names: list[str], arguments: argparse.Namespace) -> None:
    print(
        "| Shape | Library | Step, ms: median (quartiles) | Speed | Peak MiB a rank"
        " | Of that, after start-up | Largest loss gap |\n" + "|---" * 7 + "|"
    )
    ours = {}
    for name in names:
        runs = measure(SHAPES[name], arguments)
        if not report(name, runs):
            sys.exit(f"bench: on {name}, the losses differ by more than {LOSS_TOLERANCE}")
        ours[name] = next(run for run in runs if run.vote_seconds)
    print("\n| Shape | Votes a step | A vote, ms | Share of the step |\n" + "|---" * 4 + "|")
    for name, run in ours.items():
        vote = statistics.median(run.vote_seconds)
        print(f"| {name} | {run.votes} | {vote * 1e3:.2f} | {run.votes * vote / run.median:.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__.split("\n")[0])
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="SHAPE",
        help=f"of {', '.join(SHAPES)}; default: the first 3, wide's checkpoints, and --capped",
    )
    parser.add_argument("--ranks", type=int, default=2, help="with 1, the unsharded model runs too")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, help="timed steps, after the warm-up")
    parser.add_argument(
        "--checkpoints", action="store_true", help="time saves and loads, in TMPDIR, and no steps"
    )
    parser.add_argument(
        "--capped", action="store_true", help="only train a model that one process can't hold"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {min(unknown)}; choose from {', '.join(SHAPES)}")
    if arguments.ranks < 1 or (arguments.steps is not None and arguments.steps <= 1):
        parser.error("expected at least 1 rank and 2 steps")

    if arguments.capped:
        train_under_a_cap()
        return
    if not arguments.checkpoints:
        compare_steps(arguments.shapes or list(SHAPES)[:3], arguments)
    if arguments.checkpoints or not arguments.shapes:
        for name in arguments.shapes or ["wide"]:
            compare_checkpoints(name, SHAPES[name], arguments.device, arguments.ranks)
    if not arguments.shapes and not arguments.checkpoints and arguments.device == "cpu":
        train_under_a_cap()


if __name__ == "__main__":
    main()
