"""What only a GPU shows. These cases run on CUDA and on the test device."""

import gc
import os

import libfsdp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from parity import DEVICE, RANK, SIZE, Net, batch, refused, same, sharded_net, take_faults
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

GPUS = torch.get_device_module(DEVICE)


def test_each_rank_takes_the_gpu_of_its_local_rank():
    """The job has never chosen one."""
    index = int(os.environ["LOCAL_RANK"]) % GPUS.device_count()
    assert libfsdp.init().device() == torch.device(DEVICE, index)
    assert GPUS.current_device() == index


@same
def test_the_programs_collectives_may_fall_between_any_gathers(run):
    model = run.train(run.shard(Net(4)))
    if run.sharded:
        total, works = torch.ones(3), []
        model.blocks[RANK % 3].register_forward_hook(
            lambda *_: works.append(dist.all_reduce(total, async_op=True))
        )
    run.train(model, steps=1)
    if run.sharded:
        works[0].wait()
        assert total.tolist() == [SIZE] * 3
    return model


def test_capture_into_a_graph_is_refused_by_name():
    model, x = sharded_net(), batch(RANK)
    if DEVICE == "cuda":
        # NCCL's watchdog may be polling meanwhile.
        capture = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local")
        with refused("capture of a CUDA graph"), capture:
            model(x + 1)
    else:
        GPUS.set_capturing(True)
        with refused("capture of a CUDA graph"):
            model(x + 1)
        GPUS.set_capturing(False)
    model(x).sum().backward()


@same
def test_a_whole_step_is_captured_and_replayed(run):
    """The test device has no graphs. It runs the step while it captures, and checks its events."""
    world = libfsdp.init(group=dist.new_group()) if run.sharded else None
    model = run.shard(Net(), world=world)  # A capture changes its world for good.
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    inputs = {rank: batch(rank) for rank in run.ranks}
    warm_up, replays = 4, 3

    def step():
        optimizer.zero_grad()
        run.mean(lambda rank: model(inputs[rank]).square().mean()).backward()
        optimizer.step()

    def repeat(work, first, end):
        for number in range(first, end):
            for rank, tensor in inputs.items():
                tensor.copy_(batch(rank, number))
            work()

    if not run.sharded:
        repeat(step, 0, warm_up + replays)
        return model
    with libfsdp.FixedRoute(world=world) as route:
        repeat(lambda: (step(), route.end_step()), 0, warm_up)
        assert route.is_fixed()
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                step()
            repeat(graph.replay, warm_up, warm_up + replays)
        else:
            GPUS.set_capturing(True)
            repeat(lambda: (step(), route.end_step()), warm_up, warm_up + replays)
            GPUS.set_capturing(False)
    return model


def test_leaving_the_device_is_refused():
    model = sharded_net()
    with refused("can't leave its device"):
        model.cpu()
    model(batch(RANK)).sum().backward()


class Speaker(nn.Module):
    """Its root has an embedding and a head, each of several times a layer's size."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2400, 120)
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(120, 480, False), nn.Tanh(), nn.Linear(480, 120, False))
                for _ in range(6)
            )
        )
        self.head = nn.Linear(120, 2400, False)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens))).mean()


def requested(figure):
    """Unlike the allocated bytes, these don't depend on which blocks the allocator had at hand."""
    return torch.accelerator.memory_stats()[f"requested_bytes.all.{figure}"]


def peaks_along_a_step(fully_shard, **options):
    """The allocator's peak in each stretch between two layers, of forward and then of backward."""
    gc.collect()
    libfsdp.collectives.barrier()
    before, peaks = requested("current"), []

    def note(*_):
        peaks.append(requested("peak") - before)
        torch.accelerator.reset_peak_memory_stats()

    def note_now_and_in_backward(module, args, output):
        note()
        output.register_hook(note)

    model = Speaker()
    for layer in model.layers:
        layer[1].register_forward_hook(note_now_and_in_backward)
        fully_shard(layer, **options)
    fully_shard(model, **options)
    for _ in range(3):
        model.zero_grad()
        note()
        peaks.clear()
        loss = model(torch.zeros(1, dtype=torch.long))
        note()
        loss.backward()
        note()
    return peaks


@pytest.mark.parametrize("copies", [1, 2] if SIZE == 4 else [1])
@pytest.mark.parametrize(
    "dtypes", [(None, None), (torch.bfloat16, None), (torch.bfloat16, torch.float32)]
)
def test_no_stretch_of_a_step_takes_more_memory_than_fsdp2_on_the_same_mesh(
    dtypes, copies, single_precision
):
    shape = (SIZE,) if copies == 1 else (copies, SIZE // copies)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    options = {"mesh": mesh, "mp_policy": fsdp2.MixedPrecisionPolicy(*dtypes)}
    peaks_along_a_step(libfsdp.fully_shard, **options)  # cuBLAS keeps the workspaces that it takes.
    ours = peaks_along_a_step(libfsdp.fully_shard, **options)
    assert take_faults() == []
    theirs = peaks_along_a_step(fsdp2.fully_shard, **options)
    take_faults()  # FSDP2's order of streams is not ours to test.
    assert len(ours) == 14
    divisor = 4 if dtypes[1] else 0  # Widening a gradient takes that one number on the device.
    stretches = enumerate(zip(ours, theirs, strict=True))
    assert [(i, a, b) for i, (a, b) in stretches if a - divisor > b] == []
