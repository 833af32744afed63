"""job.py SCENARIO: one of the two ranks of a job that test_jobs.py starts."""

import os
import signal
import sys
import time

import libfsdp
import torch
import torch.distributed as dist
from torch import nn


def trained_model():
    dist.init_process_group(dist.get_default_backend_for_device(os.environ["FSDP_TEST_DEVICE"]))
    libfsdp.init().set_resident_budget(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_type(nn.Linear))
    x = torch.ones(4, device=libfsdp.init().device())
    for _ in range(2):
        model(x).sum().backward()
    return model, x


def only_reads():
    """Rank 1 dies in mid-forward. Rank 0 reads its result, and would end with status 0."""
    model, x = trained_model()
    if dist.get_rank() == 1:
        model[0](x).sum().item()
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    print("read", model(x).sum().item())


def fails_after_cleaning_up():
    _, x = trained_model()
    dist.all_reduce(x)
    dist.destroy_process_group()
    sys.exit(3)


globals()[sys.argv[1]]()
