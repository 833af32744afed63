"""One rank of the benchmark, in Python. It is the twin of worker.cpp.

worker.py STORE_FILE fsdp2|libfsdp cpu|cuda WIDTH BLOCKS TOKENS BATCH
"""

import importlib
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn import functional

VOCABULARY = 256
HEAD_SIZE = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).view(x.size(0), x.size(1), 3, -1, HEAD_SIZE)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        y = x + self.projection(mixed.transpose(1, 2).reshape_as(x))
        result: torch.Tensor = y + self.down(functional.gelu(self.up(self.mlp_norm(y))))
        return result


class Gpt(nn.Module):
    def __init__(self, width: int, blocks: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def initialize(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, 0, 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        inputs = windows[:, :-1]
        x = self.tokens(inputs) + self.positions(torch.arange(inputs.size(1), device=inputs.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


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


def main() -> None:
    store, library, device = sys.argv[1:4]
    width, blocks, tokens, batch = map(int, sys.argv[4:])
    package = {"fsdp2": "torch.distributed.fsdp", "libfsdp": "libfsdp"}[library]
    fully_shard = importlib.import_module(package).fully_shard
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    mesh = init_device_mesh(device, (size,))
    print(peak_bytes(device), flush=True)

    model = Gpt(width, blocks, tokens)
    torch.manual_seed(0)
    model.initialize()
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    draws = torch.Generator().manual_seed(rank)

    for line in sys.stdin:
        verb, _, folder = line.strip().partition(" ")
        if verb == "step":
            windows = torch.randint(VOCABULARY, (batch, tokens + 1), generator=draws).to(device)
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = model(windows)
            loss.backward()
            optimizer.step()
            figure = loss.item()
            seconds = time.perf_counter() - start
        else:
            start = time.perf_counter()
            transfer(verb, folder, model, optimizer)
            seconds = time.perf_counter() - start
            shards = [p.to_local() for p in model.parameters() if isinstance(p, DTensor)]
            figure = sum(shard.detach().double().square().sum().item() for shard in shards)
        print(seconds, figure, peak_bytes(device), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
