"""Runs every Python block of the manual: fsdp-run -n 2 python run_python_blocks.py FOLDER

A block runs among the names that its context yields. That is `trained_model`, unless CONTEXTS has
another for the block's section.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import libfsdp
import torch
import torch.distributed as dist
import torch.utils.cpp_extension
from pages import Block, manual_blocks
from torch import nn

Names = dict[str, Any]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 2)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.blocks(x))


def join_ranks() -> None:
    if not dist.is_initialized():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = Path(sys.argv[1], "store").resolve().as_uri()
        dist.init_process_group("gloo", store, rank=rank, world_size=size)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(model: nn.Module) -> Names:
    optimizer = torch.optim.AdamW(model.parameters())
    take_step(model, optimizer)
    return {"model": model, "optimizer": optimizer}


@contextmanager
def trained_model() -> Iterator[Names]:
    join_ranks()
    names = trained(libfsdp.fully_shard(Model()))
    scheduler = torch.optim.lr_scheduler.StepLR(names["optimizer"], 10)
    yield names | {"Model": Model, "Block": nn.Linear, "scheduler": scheduler}


@contextmanager
def model_to_shard() -> Iterator[Names]:
    join_ranks()
    names: Names = {"model": Model()}
    yield names
    assert isinstance(names["model"], libfsdp.FSDPModule)
    take_step(names["model"], names["optimizer"])


@contextmanager
def pytorch_model_and_our_checkpoint() -> Iterator[Names]:
    """The weights must survive the trip from libfsdp to PyTorch and back."""
    with trained_model() as ours:
        model, optimizer = ours["model"], ours["optimizer"]
        libfsdp.save_checkpoint("run/step-100", model, optimizer)
        saved = libfsdp.full_state_dict(model)
        take_step(model, optimizer)
        yield trained(Model())
        libfsdp.load_checkpoint("back", model, optimizer)
        torch.testing.assert_close(libfsdp.full_state_dict(model), saved, rtol=0, atol=0)


@contextmanager
def no_compiler() -> Iterator[Names]:
    """Checks only the call's arguments. test/python/test_wheel.py builds such an extension."""
    with mock.patch("torch.utils.cpp_extension.load", autospec=True):
        yield {}


@contextmanager
def no_process_group() -> Iterator[Names]:
    yield {}
    dist.destroy_process_group()


CONTEXTS: dict[str, Callable[[], AbstractContextManager[Names]]] = {
    "checkpoints.md#to-and-from-pytorch": pytorch_model_and_our_checkpoint,
    "python.md#python": model_to_shard,
    "python.md#your-own-extension": no_compiler,
    "speed.md#a-dry-run": no_process_group,
}


def section_of(block: Block) -> str:
    return f"{block.page.name}#{block.section}"


def main() -> None:
    os.chdir(sys.argv[1])
    blocks = manual_blocks("python")
    unused = CONTEXTS.keys() - map(section_of, blocks)
    assert not unused, f"these sections have a context, but no Python block: {unused}"
    # A block that makes its own process group must run before the real one exists.
    blocks.sort(key=lambda block: CONTEXTS.get(section_of(block)) is not no_process_group)
    for block in blocks:
        with CONTEXTS.get(section_of(block), trained_model)() as names:
            names.update(libfsdp=libfsdp, torch=torch)
            # The blank lines give a traceback the page's own line numbers.
            exec(compile("\n" * (block.line - 1) + block.code, block.page, "exec"), names)
        print(f"ran {block}", flush=True)


if __name__ == "__main__":
    main()
