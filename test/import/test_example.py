"""examples/exported, against `transformers`."""

import runpy
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from architectures import gpt2
from running import run
from test_llama import (
    BATCH,
    CONFIGS,
    CONTEXT,
    ROOT,
    SIZES,
    STEPS,
    TEXT,
    WARMUP,
    losses_in,
    save_model,
    train_in_python,
)

SCRIPT = ROOT / "examples/exported/export.py"
prepare = runpy.run_path(str(SCRIPT))["prepare"]


def config_of(name):
    if name == "llama":
        return CONFIGS["tied"]
    config = gpt2().config
    config.vocab_size, config.n_positions = SIZES["vocab_size"], CONTEXT + 1
    return config


@pytest.mark.parametrize(("name", "more"), [("llama", []), ("gpt2", ["--recompute"])])
def test_it_follows_transformers_and_writes_a_folder(tmp_path, name, more):
    base, work, tuned = (
        save_model(config_of(name), tmp_path / "base"),
        tmp_path / "w",
        tmp_path / "t",
    )
    prepare(str(base), TEXT, work)
    options = ["--steps", STEPS, "--warmup", WARMUP, "--batch", BATCH, "--context", CONTEXT]
    options += ["--learning-rate", 1e-3, "--in-order", "--export", tuned, *more]
    result = run("fsdp-run", "-n", 3, "train-exported", work, work / "tokens", *options)

    tokens = torch.from_numpy(np.fromfile(work / "tokens", "<i4")).long()
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT)
    reference = hf.AutoModelForCausalLM.from_pretrained(base)
    expected = list(train_in_python(reference, windows, 1e-3))
    assert losses_in(result) == pytest.approx(expected, abs=1e-4)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tuned)
    torch.testing.assert_close(
        *(m(windows[-2:]).logits for m in (loaded, reference)), atol=1e-3, rtol=0
    )
    assert TEXT.read_text() in hf.AutoTokenizer.from_pretrained(tuned).decode(tokens)


def test_it_leaves_a_folder_with_files_alone(tmp_path):
    (tmp_path / "tokens").write_text("mine")
    assert "is not empty" in run(sys.executable, SCRIPT, "any", TEXT, tmp_path, status=1).stderr
    assert (tmp_path / "tokens").read_text() == "mine"
