"""Runs a framework's training program under FSDP2 and under libfsdp, and compares the losses.

A program is a function of a `Job` that returns a `Result`. It knows nothing of libfsdp. Every step
has the same `BATCH` samples on any number of ranks, so a resumed job must continue the first one.
"""

import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import time
from dataclasses import dataclass
from pathlib import Path

import libfsdp
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule

STEPS, SAVED_STEP, BATCH, LENGTH, VOCABULARY = 5, 2, 12, 9, 50
TOLERANCE = 1e-5
SECONDS = 300


@dataclass
class Job:
    ranks: int
    folder: Path
    resumes: bool = False  # From what an earlier job saved in the folder, after `SAVED_STEP` steps.


@dataclass
class Result:
    model: torch.nn.Module
    losses: list[float]  # Of each step that this job ran, over all ranks.


def samples():
    """Those of all steps. Each counts up from a random token, which a model can learn."""
    first = torch.randint(
        VOCABULARY, (STEPS * BATCH, 1), generator=torch.Generator().manual_seed(1)
    )
    return (first + torch.arange(LENGTH)) % VOCABULARY


def mean_over_ranks(loss):
    total = loss.detach().double()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def check_sharded_by_libfsdp(model, steps):
    units = [each for each in model.modules() if isinstance(each, FSDPModule)]
    assert len(units) > 2
    assert all(isinstance(each, libfsdp.FSDPModule) for each in units)
    assert all(libfsdp._C.is_sharded(each) for each in model.parameters())
    rows = sum(each.to_local().numel() for each in model.parameters())
    assert rows < 1.2 * sum(each.numel() for each in model.parameters()) / dist.get_world_size()
    assert libfsdp.init().stats()["reductions"] >= 2 * steps


def check_sharded_by_fsdp2(model):
    assert any(type(each) is dist.tensor.DTensor for each in model.parameters())


def run_rank(program, job, rank, uses_libfsdp, store, pipe):
    os.environ |= {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(job.ranks),
        "LOCAL_WORLD_SIZE": str(job.ranks),
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    torch._C._get_accelerator = lambda: torch.device("cpu")  # Also if torch is built for CUDA.
    dist.init_process_group(
        "gloo",
        f"file://{store}",
        rank=rank,
        world_size=job.ranks,
        timeout=datetime.timedelta(seconds=SECONDS),
    )
    if uses_libfsdp:
        libfsdp.install()
        libfsdp.init().set_resident_budget(0)  # Else these small models are gathered only once.
    torch.manual_seed(0)
    result = program(job)
    if uses_libfsdp:
        check_sharded_by_libfsdp(result.model, len(result.losses))
    elif job.ranks > 1:
        check_sharded_by_fsdp2(result.model)
    if rank == 0:
        pipe.send(result.losses)
    dist.barrier()


def run(program, job, *, uses_libfsdp):
    """Returns the losses. What the ranks print is in the test's output."""
    job.folder.mkdir(exist_ok=True)
    store = job.folder.parent / f"store-{time.monotonic_ns()}"
    forking = multiprocessing.get_context("fork")
    reader, writer = forking.Pipe(duplex=False)
    gc.freeze()  # Some frameworks collect, and need not look at all that was imported.
    ranks = [
        forking.Process(target=run_rank, args=(program, job, rank, uses_libfsdp, store, writer))
        for rank in range(job.ranks)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + SECONDS
    while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and (
        time.monotonic() < deadline
    ):
        multiprocessing.connection.wait(running, deadline - time.monotonic())
        if any(rank.exitcode for rank in ranks):
            deadline = min(deadline, time.monotonic() + 5)  # For the others to say what they saw.
    for rank in ranks:
        rank.kill()
        rank.join()
    name = "with" if uses_libfsdp else "without"
    assert [rank.exitcode for rank in ranks] == [0] * job.ranks, f"{job} failed {name} libfsdp"
    return reader.recv()


def assert_same_losses(found, expected):
    assert found == pytest.approx(expected, abs=TOLERANCE, rel=0)
    print("largest difference:", max(abs(a - b) for a, b in zip(found, expected, strict=True)))


def exported(folder):
    """The weights that a program has written for others to use, if any."""
    return {
        (file.name, name): tensor
        for file in folder.glob("final/*.safetensors")
        for name, tensor in load_file(file).items()
    }


def check_same_losses(program, folder, *, reference_ranks=2, resumed_ranks=3, exports=False):
    """Trains without libfsdp, then with it on two ranks, and then resumes from that checkpoint."""
    theirs, ours = folder / "reference", folder / "libfsdp"
    expected = run(program, Job(reference_ranks, theirs), uses_libfsdp=False)
    assert len(expected) == STEPS
    assert expected[-1] < expected[0] - 1000 * TOLERANCE
    assert_same_losses(run(program, Job(2, ours), uses_libfsdp=True), expected)
    assert bool(exported(theirs)) == exports
    torch.testing.assert_close(exported(ours), exported(theirs), atol=TOLERANCE, rtol=0)
    if resumed_ranks:
        resumed = run(program, Job(resumed_ranks, ours, resumes=True), uses_libfsdp=True)
        assert_same_losses(resumed, expected[SAVED_STEP:])
