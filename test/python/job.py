"""job.py SCENARIO [FOLDER]: one rank of a job that test_processes.py starts."""

import datetime
import importlib
import os
import signal
import sys
import threading
import time

import libfsdp
import torch
import torch.distributed as dist
from torch import nn


def join_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo",
        f"file://{sys.argv[2]}/store",
        rank=int(os.environ["RANK"]),
        world_size=2,
        timeout=datetime.timedelta(seconds=1000),
    )


def join(timeout=None):
    join_group()
    libfsdp.init(timeout=timeout)
    return trained_model()


def trained_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_type(nn.Linear))
    model(torch.ones(4)).sum().backward()
    return model


def interrupt_soon():
    """The timer runs only if the wait has let go of the interpreter."""
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()


def ctrl_c():
    model = join()
    if dist.get_rank() == 1:
        time.sleep(200)
    interrupt_soon()
    model(torch.ones(4))


def own_handler():
    model, heard = join(), []
    evaluate = torch.no_grad()(lambda *_: heard.append(model(torch.ones(4))))
    signal.signal(signal.SIGINT, evaluate)
    if dist.get_rank() == 0:
        interrupt_soon()
    else:
        time.sleep(1.5)
    model(torch.ones(4)).sum().backward()
    libfsdp.collectives.barrier()
    assert len(heard) == 1 - dist.get_rank()


def frozen_peer():
    model = join(timeout=6)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    model[0].unshard()


def absent_peer():
    join_group()
    if dist.get_rank() == 1:
        signal.pause()
    libfsdp.init(timeout=1)


def killed_peer():
    """Its worker keeps its sockets open, and the survivor is in a collective of its own."""
    join()
    if dist.get_rank() == 1:
        if os.fork() == 0:
            os._exit(len(sys.stdin.read()))
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))


def own_collective():
    model = join(timeout=6)
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1))
    model(torch.ones(4))


def failing_peer():
    model = join()
    if dist.get_rank() == 0:
        model[0](torch.ones(4))
        raise ValueError("as planned")
    model[0](torch.ones(4))
    dist.barrier()


def clean_exit():
    """With a model, a hook, a save and a collective that outlive the process group."""
    global model, result
    model = join()
    model.register_comm_hook(lambda bucket: bucket.reduce_scatter(bucket.gradient()))
    model(torch.ones(4)).sum().backward()
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    libfsdp.save_checkpoint_async(f"{sys.argv[2]}/saved", model)
    result = libfsdp.collectives.all_reduce(torch.ones(4))
    dist.destroy_process_group()


def data_loader_workers():
    """They read what the ranks have exchanged, before any model exists."""
    join_group()
    numbers = torch.arange(6)
    waited, read, unread = (libfsdp.collectives.all_reduce(numbers) for _ in range(3))
    assert read.sum() == 30

    def loaded(tensor):
        dataset = torch.utils.data.TensorDataset(tensor)
        loader = torch.utils.data.DataLoader(dataset, 3, num_workers=1)
        return torch.cat([batch for (batch,) in loader])

    for result in [libfsdp.collectives.wait(waited), read]:
        assert loaded(result).equal(2 * numbers)
    try:
        loaded(unread)
    except RuntimeError as error:
        print(error)


def array_in_a_child():
    model = join()
    with libfsdp.LocalScope():
        rows = next(model.parameters()).detach().numpy()
    if (child := os.fork()) == 0:
        os._exit(int(rows.sum()))
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV
    model(torch.ones(4))


def fake_group():
    """One process plays a rank of a large job, and traces it."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=dist.HashStore(), rank=5, world_size=64)
    libfsdp.init(trace=sys.argv[2])
    model = nn.Sequential(nn.Linear(640, 640, bias=False), nn.Linear(640, 640, bias=False))
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_type(nn.Linear))
    for _ in range(2):
        model(torch.ones(640)).sum().backward()
    assert [p.grad.to_local().shape for p in model.parameters()] == [(10, 640)] * 2
    assert libfsdp.init().stats()["reductions"] == 4


def no_process_group():
    trained_model()
    os.write(1, f"{libfsdp.init().size()}\n".encode())  # One write, which no other splits.


def between_languages():
    """The model of saver.cpp."""
    model = nn.Module()
    model.tokens, model.mix, model.tied = nn.Embedding(11, 8), nn.Linear(8, 5), nn.Module()
    model.one_row = nn.Parameter(torch.randn(1, 4))
    model.tied.weight = model.tokens.weight
    model.register_buffer("count", torch.tensor(0.0))
    libfsdp.fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.5, foreach=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 100)
    loaded = libfsdp.load_checkpoint(f"{sys.argv[2]}/first", model, optimizer)
    assert (loaded.step, loaded.values) == (5, {"epoch": 2})
    libfsdp.save_checkpoint(f"{sys.argv[2]}/first-again", model, optimizer)
    (model.mix(model.tokens.weight).square().mean() * model.one_row.sum()).backward()
    optimizer.step()
    libfsdp.save_checkpoint(f"{sys.argv[2]}/second", model, optimizer, values={"a": {"b": 1}})


globals()[sys.argv[1]]()
