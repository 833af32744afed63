"""Whole jobs of two ranks on GPUs. `tools/dev gpu-check jobs` runs them."""

import re
import runpy
import signal
import sys
from pathlib import Path

import gpus
import pytest
import tokenizers
import torch
import transformers
from running import TIME_LIMIT, free_port, outcomes, run, started, torchrun_variables

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "docs/architecture.md"
JOB = [sys.executable, ROOT / "test/gpu/job.py"]
VOCABULARY = 300
# Over sockets NCCL may notice the death too, and PyTorch's watchdog then aborts the process.
FAILED = [1, -signal.SIGABRT] if gpus.KIND == "cuda" else [1]


def losses_in(result):
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def check_against_the_cpu(program, tolerance, launcher=("fsdp-run", "-n", 2)):
    on_gpus = run(*launcher, *gpus.as_rank(program, 2))
    found = losses_in(on_gpus)
    assert len(found) >= 10
    assert found[-1] < found[0]
    expected = losses_in(run(*launcher, *program, FSDP_BACKEND="shm"))
    assert found == pytest.approx(expected, abs=tolerance)
    return on_gpus.stdout


def save_model(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], VOCABULARY, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token="<end>"
    ).save_pretrained(folder)


def test_the_gpt_trainer_has_the_losses_of_the_cpu():
    sizes = ["--width", 32, "--blocks", 2, "--context", 16, "--sample-bytes", 5, "--steps", 28]
    assert "backend nccl" in check_against_the_cpu(["train-gpt", TEXT, *sizes], 2e-3)  # 3 digits.


@pytest.mark.parametrize("options", [[], ["--recompute", "--offload"]])
def test_the_llama_trainer_has_the_losses_of_the_cpu(tmp_path, options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    save_model(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes), tmp_path
    )
    write_tokens = runpy.run_path(str(ROOT / "examples/llama/make_tokens.py"))["write_tokens"]
    write_tokens(str(tmp_path), [TEXT], tmp_path / "tokens")
    steps = ["--steps", 10, "--warmup", 2, "--batch", 4, "--context", 32, "--learning-rate", 3e-3]
    check_against_the_cpu(["train-llama", tmp_path, tmp_path / "tokens", *steps, *options], 1e-4)


def test_the_python_example_has_the_losses_of_the_cpu(tmp_path):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    no_draws = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # A GPU's are others.
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    save_model(
        transformers.GPT2Config(vocab_size=VOCABULARY, **sizes, **no_draws, **ends), tmp_path
    )
    options = [TEXT, "--model", tmp_path, "--context", 16, "--lr", 0.01, "--steps", 10]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = [sys.executable, ROOT / "examples/finetune.py", *options]
    check_against_the_cpu(program, 1e-4, [*torchrun, *place])


def survivor_of(program, timeout):
    """No launcher stops it."""
    ranks = torchrun_variables(2, FSDP_TIMEOUT=str(timeout))
    with started(gpus.as_rank(program, 2), [r | {"LOCAL_RANK": r["RANK"]} for r in ranks]) as job:
        return outcomes(job[:1])[0]


@pytest.mark.parametrize(
    ("fault", "timeout", "words"),
    [("kill", 10 * TIME_LIMIT, "rank 1 has died"), ("freeze", 15, "rank 1 has been silent")],
)
def test_a_survivor_does_not_wait_for_nccl(fault, timeout, words):
    status, output = survivor_of(["probe", fault, 1], timeout)
    assert status in FAILED, output
    assert words in output


def test_half_a_result_never_ends_in_success():
    status, output = survivor_of([*JOB, "only_reads"], 10 * TIME_LIMIT)
    assert status in FAILED, output
    assert "rank 1 has died" in output.partition("\nread ")[0]


def test_a_group_that_the_program_has_destroyed_is_not_aborted():
    status, output = survivor_of([*JOB, "fails_after_cleaning_up"], TIME_LIMIT)
    assert status == 3, output
