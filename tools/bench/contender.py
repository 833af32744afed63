"""Starts the benchmark's workers and talks to them.

A worker first prints its peak memory before any model exists. Then it obeys each line of its
standard input, and prints the seconds that took, a figure, and its peak memory in bytes:

  step          trains on one batch; the figure is the loss
  vote          C++ only: times one vote; the figure is the number of votes in the last step
  save FOLDER   saves the model and the optimizer; the figure is the sum of the weights' squares
  load FOLDER   loads them; the same figure
  export FOLDER saves the model as a Hugging Face folder; the figure is the extra bytes at the peak
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

MEBIBYTE = 2**20


@dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    tokens: int
    batch: int = 1
    steps: int = 20


@dataclass
class Contender:
    name: str
    ranks: list[subprocess.Popen[str]]
    start_bytes: int = 0
    peak_bytes: int = 0

    def read(self) -> list[list[float]]:
        """One line of numbers from each rank."""
        lines = [rank.stdout.readline() if rank.stdout else "" for rank in self.ranks]
        if not all(lines):
            sys.exit(f"bench: a rank of {self.name} stopped early")
        return [[float(word) for word in line.split()] for line in lines]

    def ask(self, line: str) -> tuple[float, list[float]]:
        """Returns the slowest rank's seconds, and every rank's figure."""
        for rank in self.ranks:
            print(line, file=rank.stdin, flush=True)
        seconds, figures, peaks = zip(*self.read(), strict=True)
        self.peak_bytes = int(max(peaks))
        return max(seconds), list(figures)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def start(stack: ExitStack, name: str, shape: Shape, device: str, ranks: int) -> Contender:
    store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
    python = [sys.executable, str(Path(__file__).with_name("worker.py")), str(store)]
    command = {
        "FSDP2": [*python, "fsdp2"],
        "libfsdp, Python": [*python, "libfsdp"],
        "libfsdp": ["bench-worker", "libfsdp"],
        "unsharded": ["bench-worker", "plain"],
    }[name] + [device, *map(str, (shape.width, shape.blocks, shape.tokens, shape.batch))]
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
