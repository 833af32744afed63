"""Trains a Llama whose weights alone are more than any one process may hold."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contender import GLOO, MEBIBYTE

RANKS = 8
CAP_BYTES = 2048 * MEBIBYTE
LAYERS = 64
TOLERANCE = 0.05
CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
}


def train_llama(folder: Path, ranks: int, *options: object) -> subprocess.CompletedProcess[str]:
    """The cap is on a process's heap and private mappings, touched or not.

    Shared memory would escape it, so the ranks use Gloo.
    """
    sizes = ["--batch", RANKS, "--context", 16, "--recompute", "--from-scratch"]
    command = ["fsdp-run", "-n", ranks, "train-llama", folder, folder / "tokens", *sizes, *options]
    return subprocess.run(
        [str(word) for word in command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
        env=os.environ | GLOO,
        capture_output=True,
        text=True,
        check=False,
    )


def output_of(folder: Path, ranks: int, *options: object) -> str:
    result = train_llama(folder, ranks, *options)
    if result.returncode != 0:
        sys.exit(f"bench: train-llama failed under the cap:\n{result.stderr}")
    return result.stdout


def peaks_in(output: str) -> dict[str, float]:
    rows = re.findall(r"^([a-z]+) +(?:[\d.]+ +)?([\d.]+)$", output, re.MULTILINE)
    return {kind: float(mebibytes) for kind, mebibytes in rows}


def make_model(folder: Path, layers: int) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    (folder / "tokens").write_bytes(b"".join((i % 97).to_bytes(4, "little") for i in range(4096)))
    return folder


def show_the_cap(model: Path) -> dict[str, float]:
    weights = peaks_in(output_of(model, 1, "--estimate", 1))["shards"]
    print(f"\nWeights: {weights:.0f} MiB. Cap on each process: {CAP_BYTES / MEBIBYTE:.0f} MiB.")
    if "alloc" not in (alone := train_llama(model, 1, "--steps", 0)).stderr:
        sys.exit(f"bench: one process did not run out of memory:\n{alone.stdout}{alone.stderr}")
    print("One process runs out of memory before it has the weights.")
    outputs = []
    for what, steps in [("construct, train 3 steps and save", 3), ("resume for 2 more", 5)]:
        start = time.monotonic()
        outputs.append(output_of(model, RANKS, "--steps", steps, "--checkpoint-dir", model / "run"))
        losses = ", ".join(re.findall(r"loss (\S+)", outputs[-1]))
        print(f"{RANKS} ranks {what} in {time.monotonic() - start:.0f} s. Losses: {losses}")
    if "resuming" not in outputs[-1]:
        sys.exit("bench: the second run did not resume")
    return peaks_in(outputs[0])


def train_under_a_cap() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        deep = make_model(Path(scratch, "deep"), LAYERS)
        measured = show_the_cap(deep)
        estimate = peaks_in(output_of(deep, 1, "--estimate", RANKS))
        shallow = make_model(Path(scratch, "shallow"), LAYERS // 10)
        fewer = peaks_in(output_of(shallow, RANKS, "--steps", 3))
    print(
        f"\n| Peak MiB | Estimate | Measured | With {LAYERS // 10} layers of {LAYERS} |\n"
        + "|---" * 4
        + "|"
    )
    for kind in ["shards", "gradients", "optimizer", "gathered", "pool", "total"]:
        print(f"| {kind} | {estimate[kind]} | {measured[kind]} | {fewer[kind]} |")
    if abs(estimate["total"] / measured["total"] - 1) > TOLERANCE:
        sys.exit(f"bench: the estimate is off by more than {TOLERANCE:.0%}")
    if measured["gathered"] > fewer["gathered"]:
        sys.exit("bench: gathered bytes grew with the depth")
