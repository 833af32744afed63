"""What the tests of Accelerate and of the Trainer share."""

import os

import torch
from accelerate import DistributedType, PartialState
from jobs import VOCABULARY, samples
from transformers import LlamaConfig, LlamaForCausalLM


def accept_cpus():
    """Accelerate shards only over GPUs, so this tells it that the CPU ranks are such a job."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)


def save_llama(folder, *, tied=False):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def dataset():
    return [{"input_ids": each, "labels": each} for each in samples()]
