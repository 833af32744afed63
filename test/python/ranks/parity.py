"""Runs one program twice: as a plain process on all ranks' batches, and sharded."""

import os
from contextlib import contextmanager

import libfsdp
import pytest
import torch
from torch import nn

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = os.environ.get("FSDP_TEST_DEVICE", "cpu")
WIDTH = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 13)
        self.down = nn.Linear(13, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.blocks(self.first(x) * self.scale))


def batch(rank, step=0):
    draws = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(5, WIDTH, generator=draws, device="cpu").to(DEVICE, non_blocking=True)


class Run:
    def __init__(self, sharded):
        self.sharded = sharded
        self.ranks = [RANK] if sharded else range(SIZE)

    def shard(self, model, units=Block, **options):
        if self.sharded:
            for module in reversed(list(model.modules())[1:]):
                if isinstance(module, units):
                    libfsdp.fully_shard(module, **options)
            libfsdp.fully_shard(model, **options)
        return model

    def mean(self, loss_of_rank):
        return sum(map(loss_of_rank, self.ranks)) / len(self.ranks)

    def loss(self, model, step=0):
        return self.mean(lambda rank: model(batch(rank, step)).square().mean())

    def train(self, model, optimizer=None, loss=None, steps=3, before_step=None):
        optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.05)
        for step in range(steps):
            optimizer.zero_grad()
            (loss(step) if loss else self.loss(model, step)).backward()
            if before_step:
                before_step()
            optimizer.step()
        return model

    def whole(self, value):
        if isinstance(value, nn.Module):
            state = libfsdp.full_state_dict(value) if self.sharded else value.state_dict()
            gradients = {name: self.whole(p.grad) for name, p in value.named_parameters()}
            return {name: t.clone() for name, t in state.items()}, gradients
        if isinstance(value, list | tuple):
            return [self.whole(each) for each in value]
        if isinstance(value, torch.Tensor):
            is_rows = libfsdp._C.is_sharded(value)
            return libfsdp.full_tensor(value) if is_rows else value.detach().clone()
        return value


def assert_close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def check_same(program, tolerance=1e-9):
    """The program returns models and tensors. Weights and gradients must agree."""
    results = []
    for run in [Run(sharded=True), Run(sharded=False)]:
        torch.manual_seed(0)
        results.append(run.whole(program(run)))
    assert results[1] is not None
    assert_close(*results, tolerance)


def same(program):
    def test():
        check_same(program)

    return test


def take_faults():
    """What the test device's checker has found since the last call."""
    return torch.sim.take_faults() if DEVICE == "sim" else []


def sharded_net(**options):
    torch.manual_seed(0)
    return Run(sharded=True).shard(Net(), **options)


@contextmanager
def refused(words):
    with pytest.raises(RuntimeError, match=f"(?s)libfsdp.*{words}"):
        yield
