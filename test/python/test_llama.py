"""The C++ trainer against `transformers`. FSDP_TEST_LLAMA names a model to take from the hub."""

import json
import math
import os
import re
import runpy
import shutil
from pathlib import Path

import huggingface_hub
import libfsdp
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from running import latest_step, outcomes, read_until, run, started
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "docs/architecture.md"
STEPS, WARMUP, BATCH, CONTEXT = 11, 2, 4, 32
SIZES = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
STRETCHED = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "tied": transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, pad_token_id=221),
    "untied": transformers.LlamaConfig(
        **SIZES, head_dim=8, attention_bias=True, mlp_bias=True, rope_parameters=STRETCHED
    ),
    "qwen2": transformers.Qwen2Config(**SIZES),
    "mistral": transformers.MistralConfig(
        **SIZES, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    ),
}
write_tokens = runpy.run_path(str(ROOT / "examples/llama/make_tokens.py"))["write_tokens"]


def save_model(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], SIZES["vocab_size"], special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token="<end>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_model(CONFIGS["tied"], tmp_path_factory.mktemp("base"))
    write_tokens(str(folder), [TEXT], folder / "tokens")
    return folder


def train(model, tokens, *options, ranks=2, rate=1e-3, status=0):
    common = ["--warmup", WARMUP, "--batch", BATCH, "--context", CONTEXT, "--micro-batch", 1]
    command = ["train-llama", model, tokens, *common, "--steps", STEPS, "--learning-rate", rate]
    return run("fsdp-run", "-n", ranks, *command, *options, status=status)


def losses_in(result):
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def train_in_python(model, windows, rate):
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in [(2, 0.1), (1, 0)]
    ]
    optimizer = torch.optim.AdamW(groups)
    for step, batch in enumerate(windows[: STEPS * BATCH].split(BATCH), 1):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
        for group in optimizer.param_groups:
            group["lr"] = rate * (step / WARMUP if step <= WARMUP else cosine)
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize("name", [*CONFIGS, *os.environ.get("FSDP_TEST_LLAMA", "").split()])
def test_the_trainer_follows_transformers_and_exports(name, tmp_path):
    if name in CONFIGS:
        folder, rate = save_model(CONFIGS[name], tmp_path / "base"), 1e-3
    else:
        wanted = ["*.json", "*.txt", "*.safetensors"]
        folder, rate = huggingface_hub.snapshot_download(name, allow_patterns=wanted), 2e-5
    write_tokens(str(folder), [TEXT], tmp_path / "tokens")
    ours = losses_in(
        train(folder, tmp_path / "tokens", "--in-order", "--export", tmp_path / "tuned", rate=rate)
    )

    tokens = torch.from_numpy(np.fromfile(tmp_path / "tokens", "<i4")).long()
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = list(train_in_python(reference, windows, rate))
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    with torch.no_grad():
        logits = [model(windows[-2:]).logits for model in (tuned, reference)]
    print(f"{name}: loss gaps {np.subtract(ours, theirs)}, logits {torch.dist(*logits, math.inf)}")
    assert ours == pytest.approx(theirs, abs=1e-4)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    decoded = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").decode(tokens)
    assert TEXT.read_text() in decoded


def as_an_old_base_model(folder):
    state = load_file(folder / "model.safetensors")
    state = {key.removeprefix("model."): tensor for key, tensor in state.items()}
    state["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_other_weights(folder):
    others = {key: 2 * tensor for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(others, folder / "other.safetensors", {"format": "pt"})


def heads(count, key_value):
    return SIZES | {
        "hidden_size": 4 * count,
        # With larger weights, a few steps magnify fp32's rounding to 1e-4, also in one process.
        "initializer_range": (4 * count) ** -0.5,
        "num_attention_heads": count,
        "num_key_value_heads": key_value,
    }


UNSTRETCHED = {key: value for key, value in STRETCHED.items() if "original" not in key}
# A model, what its config.json then gains (... removes a key), and a change to its other files.
FOLDERS = {
    "empty rope_scaling": (CONFIGS["untied"], {"rope_scaling": {}}, None),
    "original length beside": (CONFIGS["untied"], {"original_max_position_embeddings": 16}, None),
    "no original length": (
        CONFIGS["untied"],
        {"rope_parameters": UNSTRETCHED, "max_position_embeddings": 48},
        None,
    ),
    "mistral's heads": (
        transformers.MistralConfig(**heads(16, 8)),
        {"num_key_value_heads": ...},
        None,
    ),
    "qwen2's defaults": (
        transformers.Qwen2Config(**heads(64, 32)),
        {"num_key_value_heads": ..., "layer_types": ..., "use_sliding_window": True}
        | {"sliding_window": 4},
        None,
    ),
    "old base model": (CONFIGS["tied"], {}, as_an_old_base_model),
    "named weights": (
        CONFIGS["tied"],
        {"transformers_weights": "other.safetensors"},
        with_other_weights,
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_trainer_reads_a_folder_as_transformers_does(name, base, tmp_path):
    config, changes, change_files = FOLDERS[name]
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in fields.items() if v != ...}))
    if change_files:
        change_files(tmp_path)
    options = ["--in-order", "--export", tmp_path / "tuned"]
    ours = losses_in(train(tmp_path, base / "tokens", *options, ranks=3))

    tokens = torch.from_numpy(np.fromfile(base / "tokens", "<i4")).long()
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ours == pytest.approx(list(train_in_python(reference, windows, 1e-3)), abs=1e-4)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")


def test_a_run_with_every_saving_resumes_on_other_ranks(base, tmp_path):
    plain = losses_in(train(base, base / "tokens", "--from-scratch", ranks=1))
    options = ["--from-scratch", "--dtype", "fp16", "--recompute", "--offload"]
    options += ["--checkpoint-dir", tmp_path, "--checkpoint-every", 6]
    whole = losses_in(train(base, base / "tokens", *options))
    assert whole == pytest.approx(plain, abs=0.02)
    assert whole != plain
    shutil.rmtree(tmp_path / f"step-{STEPS}")
    assert losses_in(train(base, base / "tokens", *options, ranks=3)) == pytest.approx(
        whole[6:], abs=2e-3
    )


def test_the_trainer_saves_on_sigterm(base, tmp_path):
    options = ["--context", CONTEXT, "--steps", 10**6, "--checkpoint-dir", tmp_path]
    command = ["fsdp-run", "-n", 2, "train-llama", base, base / "tokens", *options]
    with started(command, [{}]) as (launcher,):
        read_until(launcher, "loss")
        launcher.terminate()
        ((_, output),) = outcomes([launcher])
    assert output.endswith(f"stopped by SIGTERM after step {latest_step(tmp_path)}\n")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, 'type is "yarn"'),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"is_causal": False}, "is_causal is false"),
        ({"rope_parameters": {"full_attention": {}}}, "one rotary embedding for all layers"),
        ({"notes": json.loads("[" * 70 + "]" * 70)}, "config.json: it is nested more than 64"),
        ({"notes": "a" * 10**6}, "config.json: it has more than 1000000 bytes"),
        ({"vocab_size": 250, "pad_token_id": None}, r"token \d+ at position \d+ is outside"),
        ({"tie_word_embeddings": False}, "missing: 'lm_head.weight'"),
    ],
)
def test_what_the_trainer_cannot_take_is_named(base, tmp_path, change, words):
    shutil.copy(base / "model.safetensors", tmp_path)
    config = json.loads((base / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert re.search(words, train(tmp_path, base / "tokens", ranks=1, status=1).stderr)


def test_the_trainer_names_an_adapter(base, tmp_path):
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "an adapter beside" in train(tmp_path, base / "tokens", ranks=1, status=1).stderr
    exporting = train(base, base / "tokens", "--export", tmp_path, ranks=1, status=1)
    assert "holds an adapter" in exporting.stderr


def test_a_bad_text_is_named_and_spares_the_old_tokens(base, tmp_path):
    (tmp_path / "tokens").write_bytes(b"old!")
    (tmp_path / "latin").write_bytes("caf\xe9".encode("latin-1"))
    with pytest.raises(ValueError, match="latin is not UTF-8"):
        write_tokens(str(base), [TEXT, tmp_path / "latin"], tmp_path / "tokens")
    assert (tmp_path / "tokens").read_bytes() == b"old!"


@pytest.mark.parametrize(
    "options",
    [
        ["--optimizer", "muon", "--dtype", "bf16"],
        ["--optimizer", "adafactor", "--quantize-communication"],
        ["--optimizer", "adamw8bit", "--step-in-backward", "--recompute"],
    ],
    ids=lambda options: options[1],
)
def test_each_optimizer_learns_and_resumes_on_other_ranks(base, tmp_path, options):
    options = [*options, "--checkpoint-dir", tmp_path, "--checkpoint-every", 6]
    whole = losses_in(train(base, base / "tokens", *options, rate=0.02))
    assert whole[-1] < whole[0] - 0.1
    shutil.rmtree(tmp_path / f"step-{STEPS}")
    resumed = losses_in(train(base, base / "tokens", *options, rate=0.02, ranks=3))
    assert resumed == pytest.approx(whole[6:], abs=0.02)


def test_adapters_on_a_4_bit_base_load_in_peft(base, tmp_path):
    options = ["--lora", 4, "--quantize-base", "--in-order", "--checkpoint-dir", tmp_path / "run"]
    train(base, base / "tokens", *options, "--export", tmp_path / "lora", rate=0.02)
    command = ["train-llama", base, base / "tokens", "--batch", BATCH, "--context", CONTEXT]
    (found,) = losses_in(run("fsdp-run", "-n", 3, *command, *options, "--steps", STEPS + 1))

    model, codec = transformers.AutoModelForCausalLM.from_pretrained(base), libfsdp.codecs.nf4()
    for weight in (p.detach() for p in model.model.layers.parameters() if p.dim() == 2):
        codec.decode(codec.encode(weight), weight)
    tokens = torch.from_numpy(np.fromfile(base / "tokens", "<i4")).long()
    batch = tokens.unfold(0, CONTEXT + 1, CONTEXT).split(BATCH)[STEPS]
    before = model(batch, labels=batch).loss.item()
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "lora")
    assert tuned(batch, labels=batch).loss.item() == pytest.approx(found, abs=1e-4)
    assert found < before - 0.05
    assert (
        "holds a model"
        in train(base, base / "tokens", "--lora", 4, "--export", base, status=1).stderr
    )
