"""PyTorch's side of the checkpoint tests, with the model of saver.cpp under FSDP2.

twin.py FOLDER, as the ranks of a job, reads what libfsdp wrote there and writes for it to read.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 8)
        self.mix = nn.Linear(8, 5)
        self.one_row = nn.Parameter(torch.randn(1, 4))
        self.tied = nn.Module()
        self.tied.weight = self.tokens.weight
        self.register_buffer("count", torch.tensor(0.0))

    def forward(self):
        return self.mix(self.tokens.weight).square().mean() * self.one_row.sum()


def whole(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in tensors.items()}


def require_equal(found, path, tolerance=0.0):
    expected = load_file(path)
    for name, tensor in whole(found).items():
        stored = expected[name].float() if name.endswith(".step") else expected[name]
        torch.testing.assert_close(tensor, stored, rtol=tolerance, atol=tolerance)


folder = Path(sys.argv[1])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))
model = Twin()
fully_shard(model.mix, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def live_tensors():
    flat = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = state_dict.get_state_dict(model, optimizer, options=flat)
    return weights | {k: v for k, v in moments.items() if k.startswith("state.")}


state = live_tensors()
assert len(state) == 6 + 4 * 3
dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder / "first")))
require_equal(live_tensors(), folder / "first.safetensors")

optimizer.zero_grad()
model().backward()
optimizer.step()
require_equal(live_tensors(), folder / "second.safetensors", tolerance=1e-5)

index = json.loads((folder / "exported/model.safetensors.index.json").read_text())["weight_map"]
assert len(index) == 5
for name, file in index.items():
    require_equal(
        {name: load_file(folder / "exported" / file)[name]}, folder / "second.safetensors"
    )

state = live_tensors()
del state["tied.weight"]  # PyTorch's writer refuses tensors that share memory.
dcp.save(
    state,
    storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "pieces"), save_distributed=True),
)
files = {name: 1 + i % 2 for i, name in enumerate(state)}
writer = dcp.HuggingFaceStorageWriter(
    str(folder / "consolidated"),
    fqn_to_index_mapping=files,
    save_distributed=True,
    enable_consolidation=True,
)
dcp.save(state, storage_writer=writer)
state = {name: tensor.detach().clone() for name, tensor in whole(state).items()}
if rank == 0:
    save_file(state, folder / "theirs.safetensors")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "indexed"), fqn_to_index_mapping=files)
    dcp.save(state, storage_writer=writer, no_dist=True)
dist.destroy_process_group()
