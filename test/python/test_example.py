import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from running import children_of, free_port, outcomes, read_until, run, started, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TEXT = "the mill by the river opens at nine . " * 30


def delay_one_restarted_rank(agent, first_attempt):
    """The other rank then finds only the first attempt's addresses in torchrun's store."""
    output = read_until(agent, "stopped by SIGTERM")
    wait_until(lambda: len(set(children_of(agent.pid)) - first_attempt) == 2, "both restarted")
    late = max(set(children_of(agent.pid)) - first_attempt)
    os.kill(late, signal.SIGSTOP)
    try:
        output += read_until(agent, "Loading weights")
        time.sleep(2)
    finally:
        os.kill(late, signal.SIGCONT)
    return output


@pytest.fixture
def command(tmp_path):
    words = {word: i for i, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "."))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        tmp_path / "base"
    )
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(TEXT)

    def with_options(*options):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
        common = [tmp_path / "text", "--model", tmp_path / "base", "--context", 12, "--lr", 0.01]
        return [*torchrun, *place, EXAMPLE, *common, *options]

    return with_options


def losses_in(output):
    return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ("--optimizer muon --quantize-communication", "model.safetensors"),
        (
            "--optimizer adamw8bit --step-in-backward --lora 4 --quantize-base",
            "adapter_model.safetensors",
        ),
    ],
)
def test_the_example_learns_with_less_memory(command, tmp_path, options, file):
    saving = ["--output", tmp_path / "tuned", "--checkpoint-dir", tmp_path / "run"]
    losses = losses_in(run(*command(*options.split(), *saving), **LOOPBACK).stdout)
    assert max(losses[-3:]) < losses[0] - 0.05
    assert (tmp_path / "tuned" / file).exists()


def test_the_example_follows_fsdp2_through_a_restart_and_exports(command, tmp_path):
    saving = ["--output", tmp_path / "tuned", "--checkpoint-dir", tmp_path / "run"]
    with started(command(*saving), [LOOPBACK]) as (agent,):
        output = read_until(agent, "step 1 loss")
        first_attempt = set(children_of(agent.pid))
        os.kill(min(first_attempt), signal.SIGTERM)
        output += delay_one_restarted_rank(agent, first_attempt)
        output += outcomes([agent])[0][1]
    assert agent.returncode == 0, output
    assert re.search(
        r"(?s)stopped by SIGTERM after step (\d+)\n.*resuming from \S+step-\1\n", output
    )
    ours = losses_in(output)
    assert len(ours) == 30
    assert ours == pytest.approx(losses_in(run(*command("--fsdp2"), **LOOPBACK).stdout), abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").encode(TEXT)[:12]
    assert tuned(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss < ours[0] / 2
