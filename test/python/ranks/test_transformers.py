"""Small unmodified models of `transformers`, with a unit for each layer."""

import libfsdp
import peft
import pytest
import torch
import transformers
from parity import DEVICE, RANK, assert_close, check_same

# Some of the models compute a softmax or a norm in single precision.
TOLERANCE = 1e-5
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
MODELS = {
    "GPT2LMHeadModel": TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "LlamaForCausalLM": TOKENS | SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "T5ForConditionalGeneration": TOKENS
    | {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "BertForMaskedLM": TOKENS | SIZES,
    "ViTForImageClassification": SIZES | {"image_size": 8, "patch_size": 4, "num_labels": 3},
}


def make(name):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name]))
    return model.eval()  # No dropout, which is each rank's own.


def shard(run, model):
    layers = set(model._no_split_modules)
    return run.shard(model, tuple({type(m) for m in model.modules() if type(m).__name__ in layers}))


def inputs(model, rank, step=0):
    draws = torch.Generator(DEVICE).manual_seed(10 * step + rank)
    if model.main_input_name == "pixel_values":
        return {
            "pixel_values": torch.randn(2, 3, 8, 8, generator=draws),
            "labels": torch.tensor([0, 2]),
        }
    tokens = torch.randint(3, 50, (2, 7), generator=draws)
    return {"input_ids": tokens, "labels": tokens}


def train_and_generate(run, model):
    trained = [p for p in model.parameters() if p.requires_grad]
    run.train(
        model,
        torch.optim.SGD(trained, 0.1, momentum=0.9),
        lambda step: run.mean(lambda rank: model(**inputs(model, rank, step)).loss),
        before_step=lambda: torch.nn.utils.clip_grad_norm_(trained, 1.0),
    )
    if not model.can_generate():
        return model
    # The ranks stop at different lengths.
    length = {"min_new_tokens": 2 + RANK, "max_new_tokens": 2 + RANK}
    prompt = inputs(model, RANK)["input_ids"]
    return model, model.generate(input_ids=prompt, do_sample=False, **length)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_and_generates(name):
    check_same(lambda run: train_and_generate(run, shard(run, make(name))), TOLERANCE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    def program(run):
        model = make("LlamaForCausalLM").train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        shard(run, model)
        run.mean(lambda rank: model(**inputs(model, rank)).loss).backward()
        return model

    check_same(program, TOLERANCE)


def test_a_lora_fine_tune(folder):
    def program(run):
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
        model = shard(run, peft.get_peft_model(make("LlamaForCausalLM"), config))
        result = run.whole(train_and_generate(run, model))
        model.save_pretrained(path := folder / f"{RANK}-{run.sharded}")
        merged = model.merge_and_unload()
        return result, peft.load_peft_weights(str(path), "cpu"), merged(**inputs(merged, 0)).logits

    check_same(program, TOLERANCE)


@pytest.mark.parametrize("saver", ["theirs", "ours"])
def test_save_pretrained(folder, saver):
    torch.manual_seed(0)
    model = make("GPT2LMHeadModel")
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_name("transformer.h.*"))
    if saver == "ours":
        libfsdp.save_pretrained(folder, model)
        if RANK == 0:
            model.config.save_pretrained(folder)
    else:
        model.save_pretrained(folder, is_main_process=RANK == 0)
    libfsdp.collectives.barrier()
    with torch.device("cpu"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(dict(loaded.to(DEVICE).state_dict()), expected, 0)
