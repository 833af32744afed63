"""Times one GPT under libfsdp and under PyTorch's FSDP2, and checks that their losses agree.

All contenders stay alive and take turns, a step each, so a noisy machine slows them alike. A worker
first prints its peak memory before any model exists. Then, for each line on its standard input, it
takes one step and prints the seconds, the loss and its peak memory in bytes.
"""

import argparse
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

WARM_UP_STEPS = 3
LOSS_TOLERANCE = 1e-4
MEBIBYTE = 2**20


@dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    tokens: int
    batch: int = 1
    steps: int = 20


SHAPES = {
    "tiny": Shape(64, 48, 16, steps=40),
    "medium": Shape(512, 12, 128),
    "wide": Shape(1024, 12, 64, steps=12),
    "large": Shape(2048, 20, 1024, batch=2, steps=10),
    "smoke": Shape(32, 2, 8, steps=3),
}


@dataclass
class Contender:
    name: str
    ranks: list[subprocess.Popen[str]]
    start_bytes: int = 0
    peak_bytes: int = 0
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def read(self) -> list[list[float]]:
        """One line of numbers from each rank."""
        lines = [rank.stdout.readline() if rank.stdout else "" for rank in self.ranks]
        if not all(lines):
            sys.exit(f"bench: a rank of {self.name} stopped early")
        return [[float(word) for word in line.split()] for line in lines]

    def step(self) -> None:
        for rank in self.ranks:
            print(file=rank.stdin, flush=True)
        seconds, losses, peaks = zip(*self.read(), strict=True)
        self.seconds.append(max(seconds))
        self.losses.append(statistics.fmean(losses))
        self.peak_bytes = int(max(peaks))

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def start(stack: ExitStack, name: str, command: list[str], ranks: int) -> Contender:
    job = {
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
    processes = []
    for rank in map(str, range(ranks)):
        environment = os.environ | job | {"RANK": rank, "LOCAL_RANK": rank}
        process = subprocess.Popen(
            command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        processes.append(process)
    contender = Contender(name, processes)
    contender.start_bytes = int(max(line[0] for line in contender.read()))
    return contender


def measure(shape: Shape, arguments: argparse.Namespace) -> list[Contender]:
    sizes = [arguments.device, *map(str, (shape.width, shape.blocks, shape.tokens, shape.batch))]
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
        commands = {
            "FSDP2": [sys.executable, str(Path(__file__).with_name("worker.py")), str(store)],
            "libfsdp": ["bench-worker", "libfsdp"],
        }
        if arguments.ranks == 1:
            commands["unsharded"] = ["bench-worker", "plain"]
        contenders = [
            start(stack, name, command + sizes, arguments.ranks)
            for name, command in commands.items()
        ]
        for _ in range(WARM_UP_STEPS + (arguments.steps or shape.steps)):
            for contender in contenders:
                contender.step()
    return contenders


def report(name: str, contenders: list[Contender]) -> bool:
    """Prints a row for each contender. Returns whether all losses agree with FSDP2's."""
    baseline = contenders[0]
    agree = True
    for contender in contenders:
        low, _, high = statistics.quantiles(contender.seconds[WARM_UP_STEPS:], method="inclusive")
        gaps = [abs(a - b) for a, b in zip(contender.losses, baseline.losses, strict=True)]
        agree &= all(math.isfinite(gap) and gap <= LOSS_TOLERANCE for gap in gaps)
        grown = contender.peak_bytes - contender.start_bytes
        cells = [
            name,
            contender.name,
            f"{contender.median * 1e3:.1f} ({low * 1e3:.1f}-{high * 1e3:.1f})",
            f"{baseline.median / contender.median:.2f}x",
            f"{contender.peak_bytes / MEBIBYTE:.0f}"
            f" ({contender.peak_bytes / baseline.peak_bytes:.2f}x)",
            f"{grown / MEBIBYTE:.0f} ({grown / (baseline.peak_bytes - baseline.start_bytes):.2f}x)",
            f"{max(gaps):.0e}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__.split("\n")[0])
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}; default: the first 3"
    )
    parser.add_argument("--ranks", type=int, default=2, help="with 1, the unsharded model runs too")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, help="timed steps, after the warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shape {min(unknown)}; choose from {', '.join(SHAPES)}")
    if arguments.ranks < 1 or (arguments.steps is not None and arguments.steps <= 1):
        parser.error("expected at least 1 rank and 2 steps")

    print(
        "| Shape | Library | Step, ms: median (quartiles) | Speed | Peak MiB a rank"
        " | Of that, after start-up | Largest loss gap |\n" + "|---" * 7 + "|"
    )
    for name in arguments.shapes or list(SHAPES)[:3]:
        if not report(name, measure(SHAPES[name], arguments)):
            sys.exit(f"bench: on {name}, the losses differ by more than {LOSS_TOLERANCE}")


if __name__ == "__main__":
    main()
