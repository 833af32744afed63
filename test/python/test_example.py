import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from running import free_port, run

EXAMPLE = Path(__file__).parents[2] / "examples/finetune.py"


def test_the_example_follows_fsdp2_and_exports(tmp_path):
    text = "the mill by the river opens at nine . " * 30
    words = {word: i for i, word in enumerate(sorted(set(text.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "."))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        tmp_path / "base"
    )
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(text)

    def losses(*options):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        common = [tmp_path / "text", "--model", tmp_path / "base", "--context", 12, "--lr", 0.01]
        output = run(*torchrun, *place, EXAMPLE, *common, *options, GLOO_SOCKET_IFNAME="lo").stdout
        return [float(line.split()[-1]) for line in output.splitlines()]

    ours = losses("--output", tmp_path / "tuned")
    assert len(ours) == 30
    assert ours == pytest.approx(losses("--fsdp2"), abs=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned").encode(text)[:12]
    assert tuned(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss < ours[0] / 2
