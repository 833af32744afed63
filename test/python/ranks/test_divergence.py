"""Ranks that take different paths. On four ranks, the mesh is 2 x 2."""

import multiprocessing
import os
import random
import signal
import time
from contextlib import nullcontext

import libfsdp
import pytest
import torch
from parity import RANK, SIZE, Block, Net, Run, batch, check_same, refused, same, sharded_net
from torch.utils.checkpoint import checkpoint

MESH = libfsdp.Mesh(shard=2 if SIZE == 4 else SIZE)
LAST = SIZE - 1


def loss_along(model, path, x):
    for block in path:
        x = model.blocks[block](x)
    return model.head(x).square().mean()


@pytest.mark.parametrize("units", [Block, ()])
@pytest.mark.parametrize(
    "path",
    [
        lambda rank, step: [(rank + step) % 3],
        lambda rank, _: [0, 1, 2] if rank == LAST else [1, 2],
        lambda rank, _: [2, 1, 1, 0] if rank % 2 else [0, 1, 2],
    ],
    ids=["experts", "encoder", "order"],
)
def test_each_rank_takes_its_own_path(path, units):
    def program(run):
        model = run.shard(Net(3), units, mesh=MESH)
        return run.train(
            model, loss=lambda s: run.mean(lambda r: loss_along(model, path(r, s), batch(r, s)))
        )

    check_same(program)


def random_loss(model, seed, rank, step):
    dice = random.Random(f"{seed} {rank} {step // (1 + seed % 2)}")
    x = batch(rank, step).requires_grad_()
    for block in dice.choices(model.blocks, k=dice.randrange(5)):
        reentrant = dice.choice([None, None, False, True])
        x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
    return model.head(x).square().mean()


@pytest.mark.parametrize("seed", range(int(os.environ.get("FSDP_TEST_SEEDS", "4"))))
def test_a_random_program_with_uneven_batches(seed):
    dice = random.Random(seed)
    microbatches, divisor = dice.choice([1, 2]), dice.choice(["active_ranks", "all_ranks"])
    counts = dice.sample([6, *dice.choices(range(7), k=SIZE - 1)], SIZE)

    def program(run):
        model = run.shard(Net(4), mesh=MESH)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, foreach=seed % 2 == 0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()

        with libfsdp.join(step, divisor=divisor) if run.sharded else nullcontext():
            for i in range(max(counts[rank] for rank in run.ranks)):
                active = [rank for rank in run.ranks if i < counts[rank]]
                count = len(active if divisor == "active_ranks" else run.ranks)
                last = (i + 1) % microbatches == 0
                if i % microbatches == 0:
                    optimizer.zero_grad(set_to_none=seed % 3 > 0)
                with libfsdp.no_sync(model) if run.sharded and not last else nullcontext():
                    (sum(random_loss(model, seed, r, i) for r in active) / count).backward()
                if last:
                    step()
        return model

    check_same(program)


@same
def test_rank_0_validates_and_decodes_alone(run):
    model = run.train(run.shard(Net(), mesh=MESH))
    shown = torch.zeros(2)
    with libfsdp.join() if run.sharded else nullcontext():
        if 0 in run.ranks:
            shown[0] = model.head.weight.norm().item()
            shown[1] = sum(model(batch(0, i)).sum().item() for i in range(3))
    return run.train(model), libfsdp.collectives.broadcast(shown, 0) if run.sharded else shown


@pytest.mark.parametrize("forwards", [False, True])
def test_a_rank_with_fewer_batches_or_a_skipped_backward_is_told(forwards):
    model = sharded_net(mesh=MESH)
    cause = " has run a forward" if forwards else ": calling torch.distributed.barrier.*unit Net"
    with refused(f"rank {LAST}{cause}.*use libfsdp.join"):
        for step in range(3):
            if step != 1 or RANK != LAST:
                Run(sharded=True).train(model, steps=1)
            elif forwards:
                model(batch(RANK))
        torch.distributed.barrier()


def test_join_refuses_what_it_cannot_follow():
    model = sharded_net(mesh=MESH)
    with refused("no step callback"), libfsdp.join():
        Run(sharded=True).train(model, steps=RANK)
    with refused("takes a function"), libfsdp.join(model):
        pass
    with refused("divisor is 'mean'"), libfsdp.join(divisor="mean"):
        pass
    with pytest.raises(KeyError), libfsdp.join():
        raise KeyError


def test_a_signal_to_one_rank_stops_all():
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    with libfsdp.StopSignal() as stop:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
        assert not stop.requested()
        if RANK == LAST:
            signal.raise_signal(signal.SIGTERM)
        assert stop.requested()
    signal.raise_signal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)
    assert heard == [True]
