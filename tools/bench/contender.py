"""Starts the benchmark's workers and talks to them.

A worker first prints its peak memory before any model exists. Then it obeys each line of its
standard input, and prints the seconds that took, a figure, and its peak memory in bytes:

  step          trains on one batch; the figure is the loss
  vote          C++ only: times one vote; the figure is the number of votes in the last step
  link SPEED    sets the slow group's bytes a second; the seconds are its busy time until now
  save FOLDER   saves the model and the optimizer; the figure is the sum of the weights' squares
  load FOLDER   loads them; the same figure
  keep FOLDER   C++ only: saves them in memory, and waits; the figure is the call's own seconds
  clip WHOSE    C++ only: clips by the `stock` function or by ours; the figure is the norm
  update        Python only: steps the optimizer again; the same figure
  stream DTYPE  Python only: makes each weight whole in turn; the figure sums their first rows
  export FOLDER saves the model as a Hugging Face folder; the figure is the extra bytes at the peak
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

MEBIBYTE = 2**20


@dataclass(frozen=True)
class Shape:
    width: int
    blocks: int
    tokens: int
    batch: int = 1
    steps: int = 20
    burst: int = 1  #: Steps a turn, where one is too short to warm the caches.

    @property
    def bytes(self) -> int:
        """Of the blocks' matrices."""
        return 4 * 12 * self.width**2 * self.blocks


@dataclass(frozen=True)
class Entry:
    library: str
    in_python: bool
    copies: float  #: Its peak memory on each of 2 ranks, roughly, in sizes of the model.
    variables: dict[str, str] = field(default_factory=dict)


GLOO = {"FSDP_BACKEND": "gloo"}
ENTRIES = {
    "FSDP2": Entry("fsdp2", True, 3.2),
    "floor": Entry("floor", False, 3.2),
    "libfsdp": Entry("libfsdp", False, 2.7),
    "libfsdp, Python": Entry("libfsdp", True, 2.7),
    "libfsdp, our Gloo": Entry("libfsdp", False, 2.7, GLOO),
    "libfsdp, stock Gloo": Entry("libfsdp", False, 3, GLOO | {"FSDP_STOCK_COLLECTIVES": "1"}),
    "DDP": Entry("ddp", True, 5),
    "FSDP1": Entry("fsdp1", True, 3.5),
    "DeepSpeed ZeRO-3": Entry("deepspeed", True, 8),
    "plain, Python": Entry("plain", True, 4),
}


class StoppedEarlyError(Exception):
    pass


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
            raise StoppedEarlyError(f"a rank of {self.name} stopped early")
        return [[float(word) for word in line.split()] for line in lines]

    def ask_in_a_row(self, line: str, times: int) -> list[tuple[float, list[float]]]:
        for rank in self.ranks:
            print(f"{line}\n" * times, end="", file=rank.stdin, flush=True)
        answers = []
        for _ in range(times):
            seconds, figures, peaks = zip(*self.read(), strict=True)
            self.peak_bytes = int(max(peaks))
            answers.append((max(seconds), list(figures)))
        return answers

    def ask(self, line: str) -> tuple[float, list[float]]:
        """Returns the slowest rank's seconds, and every rank's figure."""
        return self.ask_in_a_row(line, 1)[0]

    def page_faults(self) -> int:
        """So far, on rank 0."""
        return int(Path(f"/proc/{self.ranks[0].pid}/stat").read_text().rsplit(")")[-1].split()[7])

    def own_peak_bytes(self) -> int:
        """The larger rank's peak resident set, with each shared page divided among its users."""

        def of(pid: int) -> int:
            text = "".join(Path(f"/proc/{pid}/{n}").read_text() for n in ("status", "smaps_rollup"))
            sizes = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
            return 1024 * (sizes["VmHWM"] - sizes["RssShmem"] + sizes["Pss_Shmem"])

        return max(of(rank.pid) for rank in self.ranks)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def stop(processes: list[subprocess.Popen[str]], port: str) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()
    # What OpenMP and DeepSpeed leave behind.
    names = [f"__KMP_REGISTERED_LIB_{process.pid}_*" for process in processes]
    for name in [*names, f"deepspeed_allreduce_buffer_*_{port}_*"]:
        for path in Path("/dev/shm").glob(name):
            path.unlink()


def launch(
    stack: ExitStack,
    name: str,
    command: list[str],
    ranks: int,
    variables: dict[str, str] | None = None,
    *,
    alone: bool = False,
) -> Contender:
    """With `alone`, only rank 0 is started. In a variable, `{rank}` stands for the rank."""
    job = (variables or {}) | {
        "LOCAL_SIZE": str(ranks),
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        "MKL_NUM_THREADS": "1",
        # libfsdp keeps its buffers, as a GPU's allocator does for everyone. So glibc must keep
        # freed memory for every contender, or the others would fault it in again at each step.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**40),
    }
    processes: list[subprocess.Popen[str]] = []
    stack.callback(stop, processes, job["MASTER_PORT"])
    for rank in map(str, range(1 if alone else ranks)):
        own = {key: value.replace("{rank}", rank) for key, value in job.items()}
        environment = os.environ | own | {"RANK": rank, "LOCAL_RANK": rank}
        processes.append(
            subprocess.Popen(
                command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
    contender = Contender(name, processes)
    contender.start_bytes = int(max(line[0] for line in contender.read()))
    return contender


def start(
    stack: ExitStack,
    name: str,
    shape: Shape,
    device: str,
    ranks: int,
    *,
    optimizer: str = "fused",
    group: str = "real",
    variables: dict[str, str] | None = None,
) -> Contender:
    """Trains the GPT. In a group that is not real, rank 0 runs alone."""
    entry = ENTRIES[name]
    store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
    python = [sys.executable, str(Path(__file__).with_name("worker.py")), str(store)]
    sizes = map(str, (shape.width, shape.blocks, shape.tokens, shape.batch))
    program = python if entry.in_python else ["bench-worker"]
    command = [*program, entry.library, optimizer, group, device, *sizes]
    variables = entry.variables | {"DS_ACCELERATOR": device} | (variables or {})
    return launch(stack, name, command, ranks, variables, alone=group != "real")
