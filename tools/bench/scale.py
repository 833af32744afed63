"""Shows how a rank's costs grow with the number of ranks, and a step's with the number of units."""

import math
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from contender import GLOO, Contender, launch

REAL_RANKS = [4, 16, 64, 128]
SIMULATED_RANKS = [64, 1024, 16_384]
UNITS = [1000, 10_000]


def print_heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|", flush=True)


def line_of(job: Contender, *ranks: int) -> list[list[float]]:
    return Contender(job.name, [job.ranks[rank] for rank in ranks]).read()


def measure_real_ranks(ranks: int) -> None:
    """Over Gloo, as a GPU job's votes go."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        job = launch(stack, f"{ranks} ranks", ["bench-scale", "ranks", folder], ranks, GLOO)
        descriptors, vote, in_order, independent, load = line_of(job, 0)[0]
        survivors = [rank for rank in range(ranks) if rank != ranks // 2]
        seconds = [line[0] for line in line_of(job, *survivors)]
    if any(map(math.isnan, seconds)):
        sys.exit(f"bench: among {ranks} ranks, some have not named the one that died")
    print(
        f"| {ranks} | {descriptors:.0f} | {vote:.0f} | {max(seconds):.2f} | {in_order:.2f}"
        f" | {independent:.3f} | {load:.3f} |",
        flush=True,
    )


def measure_units(units: int) -> None:
    with ExitStack() as stack:
        job = launch(stack, f"{units} units", ["bench-scale", "units", str(units)], 2)
        cells = " | ".join(f"{seconds:.2f}" for seconds in line_of(job, 0)[0])
    print(f"| {units} | {cells} |", flush=True)


def show_growth() -> None:
    print_heading(
        "Processes",
        "Descriptors",
        "Bytes a vote",
        "Naming a dead rank, s",
        "`materialize`, s",
        "With `independent_draws`, s",
        "A load, s",
    )
    for ranks in REAL_RANKS:
        measure_real_ranks(ranks)
    print_heading(
        "Simulated ranks",
        "Neighbours",
        "Naming a dead rank, s",
        "A frozen one, s",
        "Bytes a vote",
        "The store's bytes a rank a second",
        "Manifest, KiB",
        "Reading it, ms",
    )
    for ranks in SIMULATED_RANKS:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["bench-simulation", str(ranks), folder], check=True)
    print_heading("Units", "`fully_shard`, s", "First step, s", "Steady step, s")
    for units in UNITS:
        measure_units(units)
