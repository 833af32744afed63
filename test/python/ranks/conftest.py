"""Every rank runs these cases, in the same order, under fsdp-run."""

import datetime
import gc
import os
import shutil
import tempfile
from pathlib import Path

import libfsdp
import pytest
import torch
import torch.distributed as dist
from parity import DEVICE, take_faults

collect_ignore = ["test_gpu.py"] if DEVICE == "cpu" else []


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: the case is about the CPU, and runs only there")


def pytest_runtest_logstart(nodeid):
    """Whoever runs the suite can then go on after a case that has failed or crashed."""
    if folder := os.environ.get("FSDP_TEST_PROGRESS"):
        with Path(folder, os.environ["RANK"]).open("a") as begun:
            print(nodeid, file=begun)


@pytest.fixture(scope="session", autouse=True)
def job():
    """Joins the process group, and returns a folder that the ranks share."""
    folder = Path(tempfile.gettempdir()) / f"libfsdp-{os.getppid()}-{os.environ['MASTER_PORT']}"
    folder.mkdir(exist_ok=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        dist.get_default_backend_for_device(DEVICE),
        init_method=f"file://{folder}/store",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=datetime.timedelta(seconds=200),
    )
    libfsdp.init().set_resident_budget(0)  # Else these small models would be gathered only once.
    torch.set_default_dtype(torch.float64)
    if DEVICE != "cpu":
        torch.set_default_device(libfsdp.init().device())
        torch.backends.cudnn.allow_tf32 = False  # Its rounding would exceed the tolerances.
    gc.freeze()  # Some cases collect, and need not look at all that was imported.
    yield folder
    gc.unfreeze()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def meet_afterwards():
    yield
    libfsdp.collectives.barrier()
    assert take_faults() == []


@pytest.fixture
def folder(job, request):
    path = job / request.node.name
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture
def single_precision():
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(torch.float64)
