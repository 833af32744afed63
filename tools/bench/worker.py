"""One rank of the benchmark, in Python. It does what worker.cpp does.

worker.py STORE_FILE LIBRARY OPTIMIZER real|fake|slow DEVICE WIDTH BLOCKS TOKENS BATCH

OPTIMIZER is fused, stock, none, muon or muon-whole.
"""

import ctypes
import functools
import importlib
import os
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from typing import cast

import torch
import torch.distributed as dist
from gpt import VOCABULARY, Gpt
from libraries import package_of, prepare
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor


def peak_bytes(device: str) -> int:
    if device != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def sum_of_squares(model: Gpt) -> float:
    shards = [cast(DTensor, parameter).to_local() for parameter in model.parameters()]
    return sum(shard.detach().double().square().sum().item() for shard in shards)


def transfer(verb: str, folder: str, model: Gpt, optimizer: torch.optim.Optimizer) -> None:
    # Here, so that it adds nothing to the memory of the runs that only step.
    from torch.distributed.checkpoint import state_dict, state_dict_loader, state_dict_saver

    weights, moments = state_dict.get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    if verb == "save":
        state_dict_saver.save(state, checkpoint_id=folder)
    else:
        state_dict_loader.load(state, checkpoint_id=folder)
        state_dict.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments
        )


def weights_of(model: Gpt, library: str, dtype_name: str) -> Iterator[torch.Tensor]:
    """Each side casts before it gathers."""
    dtype = getattr(torch, dtype_name)
    if library == "libfsdp":
        return (whole for _, whole in package_of(library).stream_weights(model, dtype=dtype))
    return (entry.to(dtype).full_tensor() for entry in model.state_dict().values())


@functools.cache
def link() -> ctypes.CDLL:
    """See link.h."""
    library = ctypes.CDLL(shutil.which("libbench-link.so", os.R_OK))
    library.set_link_bandwidth.argtypes = [ctypes.c_double]
    library.take_link_seconds.restype = ctypes.c_double
    return library


def join_world(store: str, group: str, device: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device != "cpu":
        torch.get_device_module(device).set_device(rank)
    if group == "real":
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
        return
    torch.set_flush_denormal(True)  # What it computes with is whatever the buffers hold.
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    if group == "slow":
        link().register_slow_group(size)
        slow = torch._C._distributed_c10d._resolve_process_group("slow")  # type: ignore[arg-type]
        cpu = torch.device("cpu")
        dist.Backend.register_backend("slow", lambda *_: slow._get_backend(cpu), devices=["cpu"])
    in_memory = torch._C._distributed_c10d.HashStore()
    dist.init_process_group(group, store=in_memory, rank=rank, world_size=size)


def main() -> None:
    store, library, optimizer, group, device = sys.argv[1:6]
    width, blocks, tokens, batch = map(int, sys.argv[6:])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some libraries log there.
    getattr(package_of(library), "fully_shard", None)  # Loads ours before any memory is counted.
    join_world(store, group, device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    print(peak_bytes(device), file=answers)

    model = Gpt(width, blocks, tokens)
    torch.manual_seed(0)
    model.initialize()
    training = prepare(library, model, mesh, optimizer)
    draws = torch.Generator().manual_seed(dist.get_rank())

    for line in sys.stdin:
        verb, _, argument = line.strip().partition(" ")
        if verb == "step":
            windows = torch.randint(VOCABULARY, (batch, tokens + 1), generator=draws).to(device)
            start = time.perf_counter()
            figure = training.step(windows).item()
            seconds = time.perf_counter() - start
        elif verb == "update":
            start = time.perf_counter()
            training.optimizer.step()
            figure = sum_of_squares(model)
            seconds = time.perf_counter() - start
        elif verb == "link":
            link().set_link_bandwidth(float(argument))
            seconds, figure = link().take_link_seconds(), 0
        elif verb == "stream":
            start = time.perf_counter()
            figure = sum(
                whole[0].double().sum().item() for whole in weights_of(model, library, argument)
            )
            seconds = time.perf_counter() - start
        else:
            start = time.perf_counter()
            transfer(verb, argument, model, training.optimizer)
            seconds = time.perf_counter() - start
            figure = sum_of_squares(model)
        print(seconds, figure, peak_bytes(device), file=answers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
