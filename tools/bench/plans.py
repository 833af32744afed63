"""Plans the Llama 3 models for many ranks, on the meta device."""

import time

import libfsdp
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

# Width, the MLP's width, layers and heads.
MODELS = {
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
    "405B": (16384, 53248, 126, 128),
}
RANKS = [2**power for power in range(3, 13)]


def build(width: int, hidden_width: int, layers: int, heads: int) -> torch.nn.Module:
    config = LlamaConfig.from_dict(
        {
            "vocab_size": 128256,
            "hidden_size": width,
            "intermediate_size": hidden_width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": 8,
            "tie_word_embeddings": False,
        }
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def plan_llamas() -> None:
    print(
        "\n| Padding on ranks: | "
        + " | ".join(map(str, RANKS))
        + " | Slowest plan, s |\n"
        + "|---" * (len(RANKS) + 2)
        + "|"
    )
    policy = libfsdp.wrap.by_type(LlamaDecoderLayer)
    for name, sizes in MODELS.items():
        model = build(*sizes)
        whole = sum(parameter.nbytes for parameter in model.parameters())
        paddings, seconds = [], []
        for ranks in RANKS:
            start = time.perf_counter()
            estimate = libfsdp.estimate_memory(model, ranks, auto_wrap=policy, backend="nccl")
            seconds.append(time.perf_counter() - start)
            paddings.append(f"{estimate.shards * ranks / whole - 1:.2%}")
        print(f"| {name} | " + " | ".join(paddings) + f" | {max(seconds):.2f} |")

    model = build(*MODELS["8B"])
    precision = libfsdp.MixedPrecisionPolicy(torch.bfloat16)
    peak = libfsdp.estimate_memory(model, 8, auto_wrap=policy, mp_policy=precision, backend="nccl")
    kinds = ["shards", "gradients", "optimizer", "gathered", "pool", "total"]
    print("\n| Peak GB a GPU | " + " | ".join(kinds) + " |\n" + "|---" * 7 + "|")
    print("| 8B in bf16 | " + " | ".join(f"{getattr(peak, k) / 1e9:.2f}" for k in kinds) + " |")
