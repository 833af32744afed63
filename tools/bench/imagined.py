"""Times rank 0 of a job whose other ranks are only imagined. See link.h."""

import statistics
from contextlib import ExitStack

from contender import Shape, start
from steps import WARM_UP_TURNS, Run, take_turns

COMMUNICATION_SHARE = 0.8
FAKE_RANKS = 8


def compare_overlap(name: str, shape: Shape, turns: int | None) -> None:
    """The link is as slow as it must be for our collectives to take 80% of the floor's step."""
    with ExitStack() as stack:
        names = ["floor", "libfsdp", "libfsdp, Python", "FSDP2"]
        runs = [Run(start(stack, each, shape, "cpu", 2, group="slow")) for each in names]
        floor, ours = runs[:2]
        bandwidth = 1e9
        for turn in range(3 * WARM_UP_TURNS):
            floor.take_turn(shape.burst, timed=turn != 1)
            ours.contender.ask("step")
            busy, _ = ours.contender.ask(f"link {bandwidth}")
            bandwidth *= (busy / (COMMUNICATION_SHARE * floor.median)) ** (turn > 0)
            ours.contender.ask(f"link {bandwidth}")
        floor.seconds.clear()
        for run in runs:
            run.contender.ask(f"link {bandwidth}")
        take_turns(runs, shape, turns)
        links = [run.contender.ask(f"link {bandwidth}")[0] / len(run.losses) for run in runs]
    print(
        f"\n| {name}, at {bandwidth / 1e6:.0f} MB/s | Step, ms | Time over the floor"
        " | The link's time over the floor |\n" + "|---" * 4 + "|"
    )
    for run, link in zip(runs, links, strict=True):
        print(
            f"| {run.contender.name} | {run.median * 1e3:.1f} | {run.median / floor.median:.2f}x"
            f" | {link / floor.median:.2f}x |"
        )


def compare_overhead(shape: Shape, turns: int | None) -> None:
    """What forward and backward take beyond the plain model's, in the same language."""
    plain = {"libfsdp": "floor", "libfsdp, Python": "plain, Python", "FSDP2": "plain, Python"}
    with ExitStack() as stack:
        runs = {
            name: Run(start(stack, name, shape, "cpu", FAKE_RANKS, optimizer="none", group="fake"))
            for name in dict.fromkeys([*plain.values(), *plain])
        }
        take_turns(list(runs.values()), shape, turns)
    extra = {
        name: statistics.median(
            a - b for a, b in zip(runs[name].seconds, runs[base].seconds, strict=True)
        )
        for name, base in plain.items()
    }
    print(
        "\n| On the fake group | Host's µs a unit a step | Share of FSDP2's |\n" + "|---" * 3 + "|"
    )
    for name, seconds in extra.items():
        each = seconds / (shape.blocks + 1)
        print(f"| {name} | {each * 1e6:.0f} | {seconds / extra['FSDP2']:.3f} |")
