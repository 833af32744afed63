"""Beside the other parts of PyTorch that know of FSDP2."""

import libfsdp
import pytest
import torch
from parity import DEVICE, RANK, SIZE, WIDTH, Block, Net, Run, assert_close, batch, check_same, same
from pipeline import check_stage
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.flop_counter import FlopCounterMode


@pytest.mark.cpu
@pytest.mark.parametrize("outer", [libfsdp.fully_shard, replicate])
def test_replicate_and_fully_shard_take_different_modules(outer):
    inner = replicate if outer is libfsdp.fully_shard else libfsdp.fully_shard

    def program(run):
        model = Net()
        if run.sharded:
            for block in model.blocks:
                inner(block)
            outer(model)
        run.train(model)
        sharded = {name for name, p in model.named_parameters() if libfsdp._C.is_sharded(p)}
        if run.sharded:
            assert ("blocks.0.up.weight" in sharded) == (outer is replicate)
            assert ("head.weight" in sharded) != (outer is replicate)
        return model

    check_same(program)


@same
def test_clipping_under_a_dispatch_mode(run):
    model = run.shard(Net())
    with FlopCounterMode(display=False):
        run.loss(model).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
    return model, norm


@same
def test_conversions_and_loads_that_would_swap_tensors(run):
    model, other = run.shard(Net()), Net()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.float().double().load_state_dict(other.state_dict())
        assert torch.__future__.get_swap_module_params_on_conversion()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return run.train(model)


def test_strays_that_are_averaged_by_hand_may_be_found_in_any_order():
    model = Run(sharded=True).shard(Net())
    made = [torch.full((WIDTH,), 0.5, requires_grad=True) for _ in range(8)]
    strays = made[RANK:] + made[:RANK]  # Their addresses are in another order on each rank.
    model(batch(RANK) * sum(i * each for i, each in enumerate(strays))).square().mean().backward()
    with torch.no_grad():
        for each in strays:
            each -= libfsdp.mean_over_ranks(each.grad)
        for parameter in model.parameters():
            parameter -= parameter.grad
    everyones = libfsdp.collectives.all_gather(strays[1].detach()).view(SIZE, WIDTH)
    assert_close(everyones, strays[1].detach().expand(SIZE, WIDTH), 0)
    assert not torch.equal(strays[1], strays[2])


@pytest.mark.cpu
def test_pipeline_stages_on_a_mesh():
    stages = 2 if SIZE == 4 else 1
    mesh = init_device_mesh(DEVICE, (stages, SIZE // stages), mesh_dim_names=("stage", "data"))
    torch.manual_seed(0)
    plain = nn.Sequential(*(Block() for _ in range(stages)))

    torch.manual_seed(0)
    block = [Block() for _ in range(stages)][mesh["stage"].get_local_rank()]
    check_stage(libfsdp.fully_shard(block, mesh=mesh["data"]), plain, mesh)
