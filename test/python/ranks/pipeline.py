"""Compares sharded pipeline stages with the same layers in one process."""

import torch
import torch.distributed as dist
from parity import DEVICE, assert_close, batch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def check_stage(block, plain, mesh):
    """`plain` has a layer for each rank along "stage", and `block` is this rank's, sharded."""
    stages, copies = mesh["stage"].size(), mesh["data"].size()
    sum(plain(batch(rank)[:4]).square().mean() / copies for rank in range(copies)).backward()

    index, inputs = mesh["stage"].get_local_rank(), batch(mesh["data"].get_local_rank())[:4]
    stage = PipelineStage(block, index, stages, torch.device(DEVICE), group=mesh.get_group("stage"))
    schedule = Schedule1F1B(stage, 2, loss_fn=lambda output, _: output.square().mean())
    schedule.step(*([inputs] if index == 0 else []), target=inputs)
    assert_close(
        [p.grad.full_tensor() for p in block.parameters()],
        [p.grad for p in plain[index].parameters()],
    )
    dist.barrier()
