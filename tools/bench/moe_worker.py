"""One rank that trains the model of examples/moe from Python, with DTensor expert parallelism.

moe_worker.py STORE_FILE fsdp2|libfsdp DEVICE EXPERT_RANKS WIDTH BLOCKS TOKENS BATCH
"""

import sys
import time
from typing import cast

import torch
import torch.distributed as dist
from libraries import package_of
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single, all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from worker import join_world, peak_bytes

VOCABULARY, HEAD_SIZE, EXPERTS, TOP_K = 256, 32, 8, 2


class Experts(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, width, 2 * width) / (3 * width) ** 0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * width, width) / (6 * width) ** 0.5)

    def forward(self, tokens: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        up, down = cast(DTensor, self.up), cast(DTensor, self.down)
        ranks, group = up.device_mesh.size(), up.device_mesh.get_group()
        sent = choices.flatten().bincount(minlength=EXPERTS).view(ranks, -1)
        received = all_to_all_single(sent, None, None, group).cpu()
        sizes = received.sum(1).tolist(), sent.sum(1).tolist()
        by_rank = choices.flatten().argsort(stable=True)
        numbers = torch.arange(EXPERTS // ranks).repeat(ranks).repeat_interleave(received.flatten())
        by_expert = numbers.argsort(stable=True).to(tokens.device)

        arrived = all_to_all_single_autograd(tokens[by_rank // TOP_K], *sizes, group)[by_expert]
        parts = arrived.split_with_sizes(received.sum(0).tolist())
        weights = zip(parts, up.to_local().unbind(), down.to_local().unbind(), strict=True)
        outputs = torch.cat([nn.functional.gelu(x @ first) @ last for x, first, last in weights])
        back = all_to_all_single_autograd(outputs[by_expert.argsort()], sizes[1], sizes[0], group)
        return back[by_rank.argsort().view_as(choices)]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.router, self.experts = nn.Linear(width, EXPERTS), Experts(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_SIZE))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        tokens = self.experts_norm(x).flatten(0, 1)
        weights, choices = self.router(tokens).softmax(1).topk(TOP_K)
        mixed = (self.experts(tokens, choices) * weights[..., None]).sum(1)
        return torch.add(x, mixed.view_as(x))


class Gpt(nn.Module):
    def __init__(self, width: int, blocks: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        places = torch.arange(windows.size(1) - 1, device=windows.device)
        x = self.blocks(self.tokens(windows[:, :-1]) + self.positions(places))
        logits = self.head(self.norm(x))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main() -> None:
    store, library, device = sys.argv[1:4]
    expert_ranks, width, blocks, tokens, batch = map(int, sys.argv[4:])
    fully_shard = package_of(library).fully_shard
    join_world(store, "real", device)
    ranks = dist.get_world_size()
    mesh = init_device_mesh(
        device, (ranks // expert_ranks, expert_ranks), mesh_dim_names=("data", "expert")
    )
    everyone = mesh._flatten()
    print(peak_bytes(device), flush=True)

    torch.manual_seed(0)
    model = Gpt(width, blocks, tokens)
    for block in model.blocks:
        experts = cast(Experts, block.experts)
        for name, parameter in list(experts.named_parameters()):
            setattr(
                experts,
                name,
                nn.Parameter(distribute_tensor(parameter, mesh["expert"], [Shard(0)])),
            )
        controls = fully_shard(experts, mesh=mesh["data"])
        controls.set_gradient_divide_factor(ranks)
        controls.set_force_sum_reduction_for_comms(True)  # Gloo has no sum with a factor.
        fully_shard(block, mesh=everyone)
    fully_shard(model, mesh=everyone)
    # PyTorch's fused kernel takes DTensors of only one mesh at a time.
    groups = [
        {"params": [p for name, p in model.named_parameters() if (".experts." in name) == kind]}
        for kind in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)
    draws = torch.Generator().manual_seed(dist.get_rank())

    for _ in sys.stdin:
        windows = torch.randint(VOCABULARY, (batch, tokens + 1), generator=draws).to(device)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(windows)
        loss.backward()
        optimizer.step()
        figure = loss.item()
        print(time.perf_counter() - start, figure, peak_bytes(device), flush=True)


if __name__ == "__main__":
    main()
