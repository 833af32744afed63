"""Times saves and resharded loads beside torch.distributed.checkpoint and a plain write."""

import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from contender import MEBIBYTE, Shape, start

ROUNDS = 5
LIBRARIES = ["FSDP2", "libfsdp"]
CHUNK = 8 * MEBIBYTE

Times = dict[tuple[str, str], list[float]]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def write_plainly(folder: Path, size: int, writers: int) -> float:
    chunk = memoryview(os.urandom(CHUNK))

    def write(number: int) -> None:
        with (folder / str(number)).open("wb", buffering=0) as file:
            for done in range(0, size // writers, CHUNK):
                file.write(chunk[: size // writers - done])
            os.fsync(file.fileno())

    folder.mkdir()
    begin = time.perf_counter()
    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(write, range(writers)))
    return time.perf_counter() - begin


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_both(folder: Path, shape: Shape, device: str, ranks: int) -> tuple[Times, float]:
    """Saves on `ranks` ranks and loads on another number. Also returns an export's extra bytes."""
    times: Times = defaultdict(list)
    saved = {}
    with ExitStack() as stack:
        savers = [start(stack, name, shape, device, ranks) for name in LIBRARIES]
        for saver in savers:
            saver.ask("step")
            saver.ask("step")
        for _ in range(ROUNDS):
            for saver in savers:
                remove(folder / saver.name)
                seconds, squares = saver.ask(f"save {folder / saver.name}")
                times["save", saver.name].append(seconds)
                saved[saver.name] = sum(squares)
            remove(folder / "plain")
            size = size_of(folder / "libfsdp")
            times["save", "plain"].append(write_plainly(folder / "plain", size, ranks))
        remove(folder / "plain")
        extra = max(savers[1].ask(f"export {folder / 'export'}")[1])

    with ExitStack() as stack:
        loaders = [
            start(stack, name, shape, device, other_than(ranks, device)) for name in LIBRARIES
        ]
        for loader in loaders:
            loader.ask("step")  # PyTorch loads only into state that exists.
        for _ in range(ROUNDS):
            for loader in loaders:
                evict(folder / loader.name)
                for kind in ["load from disk", "load from the page cache"]:
                    seconds, squares = loader.ask(f"load {folder / loader.name}")
                    times[kind, loader.name].append(seconds)
                    if not math.isclose(sum(squares), saved[loader.name], rel_tol=1e-9):
                        sys.exit(f"bench: {loader.name} did not load the weights that it saved")
    return times, extra


def other_than(ranks: int, device: str) -> int:
    """There may be no further GPU."""
    return ranks + 1 if device == "cpu" else max(ranks - 1, 1)


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"


def time_by_tensors(folder: Path, blocks: int, device: str, ranks: int) -> list[float]:
    """For a model so narrow that its bytes don't count."""
    with ExitStack() as stack:
        ours = start(stack, "libfsdp", Shape(32, blocks, 8), device, ranks)
        ours.ask("step")
        return [
            statistics.median(ours.ask(f"{verb} {folder / verb_folder}")[0] for _ in range(ROUNDS))
            for verb, verb_folder in [("save", "narrow"), ("load", "narrow"), ("export", "model")]
        ]


def compare_checkpoints(name: str, shape: Shape, device: str, ranks: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        times, extra = time_both(folder, shape, device, ranks)
        print(
            f"\n{name}: {size_of(folder / 'libfsdp') / MEBIBYTE:.0f} MiB, saved on {ranks} rank(s)"
            f" and loaded on {other_than(ranks, device)}. Seconds: median (range).\n\n"
            "| | torch.distributed.checkpoint | libfsdp | Speed | A plain write |\n"
            + "|---" * 5
            + "|"
        )
        for kind in dict.fromkeys(kind for kind, _ in times):
            theirs, ours = (times[kind, library] for library in LIBRARIES)
            speed = statistics.median(theirs) / statistics.median(ours)
            plain = spread(times[kind, "plain"]) if kind == "save" else ""
            print(f"| {kind} | {spread(theirs)} | {spread(ours)} | {speed:.2f}x | {plain} |")
        unit = (12 * shape.width + 13) * shape.width * 4
        print(f"\nAn export takes {extra / MEBIBYTE:.0f} MiB more, or {extra / unit:.2f} units.\n")

        print("| Blocks of width 32 | Save, s | Load, s | Export, s |\n" + "|---" * 4 + "|")
        for blocks in [4 * shape.blocks, 40 * shape.blocks]:
            cells = [f"{seconds:.3f}" for seconds in time_by_tensors(folder, blocks, device, ranks)]
            print(f"| {blocks} | {' | '.join(cells)} |", flush=True)
