"""Runs one test on forked ranks, which meet over Gloo on the loopback interface."""

import multiprocessing
import os
import queue
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from cases import Case
from private import is_private_attribute
from stand_ins import RankTest


class Outcome(NamedTuple):
    status: str
    reason: str = ""
    details: str = ""


PASSED = Outcome("passed")


def run_on_ranks(case: Case, prepare: Callable[[], None], seconds: float) -> Outcome:
    """Each rank first calls `prepare`. The first rank that doesn't pass decides the outcome."""
    context = multiprocessing.get_context("fork")
    outcomes: multiprocessing.Queue[Outcome] = context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "output").touch()
        ranks = [
            context.Process(target=_rank_main, args=(case, rank, prepare, folder, outcomes))
            for rank in range(case.kind(case.method).world_size)
        ]
        for process in ranks:
            process.start()
        try:
            outcome = _wait(ranks, outcomes, seconds)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        output = (folder / "output").read_text(errors="replace")
    return outcome._replace(details=outcome.details + output)


def _wait(
    ranks: "list[multiprocessing.context.ForkProcess]",
    outcomes: "multiprocessing.Queue[Outcome]",
    seconds: float,
) -> Outcome:
    deadline = time.monotonic() + seconds
    running = len(ranks)
    while running:
        try:
            if (outcome := outcomes.get(timeout=0.2)) != PASSED:
                return outcome
            running -= 1
        except queue.Empty:
            for rank, process in enumerate(ranks):
                if process.exitcode is not None:
                    return Outcome("failed", f"rank {rank} ended with status {process.exitcode}")
            if time.monotonic() > deadline:
                return Outcome("failed", f"it didn't end in {seconds:g} seconds")
    return PASSED


def _rank_main(
    case: Case,
    rank: int,
    prepare: Callable[[], None],
    folder: Path,
    outcomes: "multiprocessing.Queue[Outcome]",
) -> None:
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    test = case.kind(case.method)
    test.rank = rank
    try:
        prepare()
        address = (folder / "store").as_uri()
        dist.init_process_group("gloo", address, rank=rank, world_size=test.world_size)
        torch.manual_seed(0)
        test.setUp()
        getattr(test, case.method)()
        dist.barrier()  # A rank that is done may still have to supply its shards.
        outcome = PASSED
    except Exception as error:
        outcome = _outcome_of(error, test)
    sys.stdout.flush()
    outcomes.put(outcome)
    # Had it left, the others could report that before the cause. The parent ends all ranks.
    if parent := multiprocessing.parent_process():
        parent.join()


def _outcome_of(error: Exception, test: RankTest) -> Outcome:
    if isinstance(error, unittest.SkipTest):
        return Outcome("left out", f"skipped: {error}")
    if isinstance(error, AttributeError) and is_private_attribute(error.name or ""):
        return Outcome("left out", f"it reaches the private {error.name}")
    first_line = str(error).strip().partition("\n")[0]
    where = f"on rank {test.rank}" + (f", with {test.subtest}" if test.subtest else "")
    details = f"{where}:\n{traceback.format_exc()}"
    return Outcome("failed", f"{type(error).__name__}: {first_line}", details)
