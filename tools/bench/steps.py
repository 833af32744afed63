"""Times a training step under each library, and checks that their results agree.

Contenders stay alive and take turns, so a noisy machine slows them alike. If they don't all fit in
memory they run in heats, each with libfsdp, whose time then links the heats.
"""

import argparse
import importlib.util
import re
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from contender import ENTRIES, MEBIBYTE, Contender, Shape, start

OURS = "libfsdp"
WARM_UP_TURNS = 3
LOSS_TOLERANCE = 1e-4


@dataclass
class Run:
    contender: Contender
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)
    vote_seconds: list[float] = field(default_factory=list)
    votes: int = 0
    peak_bytes: int = 0

    def take_turn(self, burst: int, *, timed: bool) -> None:
        faults = self.contender.page_faults()
        answers = self.contender.ask_in_a_row("step", burst)
        self.losses += [statistics.fmean(losses) for _, losses in answers]
        if timed:
            self.seconds += [seconds for seconds, _ in answers[burst > 1 :]]
            self.faults.append((self.contender.page_faults() - faults) / burst)
        if self.contender.name == OURS:
            seconds, (votes, *_) = self.contender.ask("vote")
            self.vote_seconds.append(seconds)
            self.votes = int(votes)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def take_turns(runs: list[Run], shape: Shape, turns: int | None) -> None:
    for turn in range(-WARM_UP_TURNS, turns or shape.steps):
        for run in runs:
            run.take_turn(shape.burst, timed=turn >= 0)


def print_beside_the_first(
    labels: str, runs: dict[str, Run], device: str, ratio: Callable[[float, float], float]
) -> None:
    """A row for each run, while it lives. The ratio is of its time and the first run's."""
    first = next(iter(runs.values()))
    for name, run in runs.items():
        low, _, high = statistics.quantiles(run.seconds, method="inclusive")
        peak = run.contender.own_peak_bytes() if device == "cpu" else run.contender.peak_bytes
        gap = max(abs(a - b) for a, b in zip(run.losses, first.losses, strict=True))
        print(
            f"| {labels} | {name} | {run.median * 1e3:.1f} ({low * 1e3:.1f}-{high * 1e3:.1f}) | "
            f"{ratio(run.median, first.median):.2f}x | {peak / MEBIBYTE:.0f} | {gap:.0e} |",
            flush=True,
        )
        if not gap <= LOSS_TOLERANCE:
            sys.exit(f"bench: the losses of {name} are off by more than {LOSS_TOLERANCE}")


def plan_heats(names: list[str], shape: Shape, arguments: argparse.Namespace) -> list[list[str]]:
    available = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
    # A GPU holds two at a time: the large shape takes a quarter of 80 GB or more under each.
    room = 0.9 * 1024 * int(available[0]) if arguments.device == "cpu" else 0

    def need(heat: list[str]) -> float:
        holes = 1.7  # In a heap that is never trimmed.
        sizes = [holes * ENTRIES[name].copies * shape.bytes + 400 * MEBIBYTE for name in heat]
        return float(arguments.ranks * sum(sizes))

    heats = [[OURS]]
    for name in (name for name in names if name != OURS):
        if len(heats[-1]) > 1 and need([*heats[-1], name]) > room:
            heats.append([OURS])
        heats[-1].append(name)
    return heats


def run_heat(names: list[str], shape: Shape, arguments: argparse.Namespace) -> dict[str, Run]:
    place = shape, arguments.device, arguments.ranks
    with ExitStack() as stack:
        runs = {n: Run(start(stack, n, *place, optimizer=arguments.optimizer)) for n in names}
        take_turns(list(runs.values()), shape, arguments.steps)
        for run in runs.values():
            on_cpu = arguments.device == "cpu"
            run.peak_bytes = run.contender.own_peak_bytes() if on_cpu else run.contender.peak_bytes
    return runs


def measure(names: list[str], shape: Shape, arguments: argparse.Namespace) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for number, heat in enumerate(plan_heats(names, shape, arguments)):
        results = run_heat(heat, shape, arguments)
        scale = runs.get(OURS, results[OURS]).median / results[OURS].median
        for run in results.values():
            run.seconds = [seconds * scale for seconds in run.seconds]
        runs = results | runs
        if number > 0:
            print(f"bench: a further heat, scaled by {scale:.2f}: {heat[1:]}", file=sys.stderr)
    return {name: runs[name] for name in names}


def report(shape: str, runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        low, _, high = statistics.quantiles(run.seconds, method="inclusive")
        gaps = [abs(a - b) for a, b in zip(run.losses, runs["FSDP2"].losses, strict=True)]
        cells = [
            shape,
            name,
            f"{run.median * 1e3:.1f} ({low * 1e3:.1f}-{high * 1e3:.1f})",
            f"{runs['FSDP2'].median / run.median:.2f}x",
            f"{run.median / runs['floor'].median:.2f}x",
            f"{run.peak_bytes / MEBIBYTE:.0f}",
            f"{(run.peak_bytes - run.contender.start_bytes) / MEBIBYTE:.0f}",
            f"{statistics.median(run.faults):.0f}",
            "" if name == "floor" else f"{max(gaps):.0e}",  # It trains only some parameters.
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
        if name != "floor" and not all(gap <= LOSS_TOLERANCE for gap in gaps):
            sys.exit(f"bench: the losses of {name} and FSDP2 differ by more than {LOSS_TOLERANCE}")


def compare_steps(
    shapes: dict[str, Shape], arguments: argparse.Namespace
) -> dict[str, dict[str, float]]:
    """Returns the seconds of a step, by shape and library."""
    names = ["FSDP2", "floor", OURS, "libfsdp, Python"]
    if arguments.device == "cpu" and not arguments.few:
        names += ["libfsdp, our Gloo", "libfsdp, stock Gloo", "DDP", "FSDP1"]
        if importlib.util.find_spec("deepspeed"):
            names.append("DeepSpeed ZeRO-3")
        else:
            print("bench: DeepSpeed is not installed, so it is left out", file=sys.stderr)
    print(
        "| Shape | Library | Step, ms: median (quartiles) | Speed over FSDP2 | Time over the floor"
        " | Peak MiB a rank | After start-up | Page faults | Loss gap |\n" + "|---" * 9 + "|"
    )
    results = {}
    for name, shape in shapes.items():
        results[name] = measure(names, shape, arguments)
        report(name, results[name])
    print("\n| Shape | Votes a step | A vote, ms | Share of the step |\n" + "|---" * 4 + "|")
    for name, runs in results.items():
        run = runs[OURS]
        vote = statistics.median(run.vote_seconds)
        print(f"| {name} | {run.votes} | {vote * 1e3:.3f} | {run.votes * vote / run.median:.3%} |")
    return {shape: {n: run.median for n, run in runs.items()} for shape, runs in results.items()}
