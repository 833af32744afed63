"""One rank that trains the Llama of `transformers`, as llama_worker.cpp does.

llama_worker.py DEVICE FOLDER TOKENS BATCH
"""

import sys
import time

import libfsdp
import torch
from transformers import AutoModelForCausalLM
from worker import peak_bytes


def main() -> None:
    kind, folder, tokens, batch = sys.argv[1:]
    world = libfsdp.init(device=torch.device(kind))
    print(peak_bytes(kind), flush=True)

    model = AutoModelForCausalLM.from_pretrained(folder).train()
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_name("model.layers.*"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    draws = torch.Generator().manual_seed(world.rank())

    for _ in sys.stdin:
        shape = int(batch), int(tokens) + 1
        windows = torch.randint(model.config.vocab_size, shape, generator=draws).to(world.device())
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(windows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        figure = loss.item()
        print(time.perf_counter() - start, figure, peak_bytes(kind), flush=True)


if __name__ == "__main__":
    main()
