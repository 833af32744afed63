"""Fine-tunes a Hugging Face language model on a text file, and exports it.

torchrun --nproc-per-node 2 examples/finetune.py book.txt --output tuned
"""

import argparse
import functools
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import libfsdp
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, help="a folder for from_pretrained")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2, help="windows a rank")
    parser.add_argument("--context", type=int, default=64, help="tokens a window")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--checkpoint-dir", type=Path, help="save here, and resume from the latest")
    parser.add_argument("--checkpoint-every", type=int, default=100, help="steps between saves")
    parser.add_argument("--fsdp2", action="store_true", help="use PyTorch's FSDP2, to compare")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context - 1) < 1:
        parser.error("expected at least 1 step, 1 window and 2 tokens a window")
    if arguments.checkpoint_every < 1:
        parser.error("expected at least 1 step between checkpoints")
    if arguments.fsdp2 and (arguments.output or arguments.checkpoint_dir):
        parser.error("only libfsdp saves and exports")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output {arguments.output} is a file")
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    return arguments


def read_tokens(path: Path, tokenize: Callable[[str], list[int]], context: int) -> torch.Tensor:
    try:
        tokens = tokenize(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"finetune: can't read {path} as UTF-8 text: {error}")
    if len(tokens) < context:
        sys.exit(f"finetune: {path} has {len(tokens)} tokens, and --context needs {context}")
    return torch.tensor(tokens)


def start_fsdp2() -> Callable[..., object]:
    """Returns its `fully_shard`."""
    from torch.distributed.fsdp import fully_shard

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))  # It also picks the rank's GPU.
    return functools.partial(fully_shard, mesh=mesh)


def say(line: str) -> None:
    if libfsdp.init().rank() == 0:
        print(line, flush=True)


def take_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor
) -> float:
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return libfsdp.mean_over_ranks(float(loss.detach()))


def train(model: torch.nn.Module, windows: torch.Tensor, arguments: argparse.Namespace) -> bool:
    """Returns False if a signal has ended it early."""
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr)
    torch.manual_seed(libfsdp.init().rank())
    folder, done = arguments.checkpoint_dir, 0
    if folder and (latest := libfsdp.latest_checkpoint(folder)):
        done = libfsdp.load_checkpoint(latest, model, optimizer).step or 0
        say(f"resuming from {latest}")
    with libfsdp.StopSignal() as sigterm:
        for step in range(done + 1, arguments.steps + 1):
            batch = windows[torch.randint(len(windows), (arguments.batch,))]
            say(f"step {step} loss {take_step(model, optimizer, batch):.6f}")
            stops = sigterm.requested()
            if folder and (
                stops or step % arguments.checkpoint_every == 0 or step == arguments.steps
            ):
                libfsdp.save_checkpoint(
                    folder / f"step-{step}", model, optimizer, step=step, keep_last=2
                )
            if stops:
                say(f"stopped by SIGTERM after step {step}")
                return False
    return True


def main() -> None:
    arguments = parse_arguments()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    if arguments.context > getattr(model.config, "max_position_embeddings", arguments.context):
        sys.exit(
            f"finetune: the model's --context is at most {model.config.max_position_embeddings}"
        )
    tokens = read_tokens(
        arguments.text, lambda text: tokenizer.encode(text, verbose=False), arguments.context
    )

    # libfsdp joins the job by itself. After a restart, `init_process_group` may read the addresses
    # that the dead ranks left in torchrun's store, and then it fails or hangs.
    fully_shard = start_fsdp2() if arguments.fsdp2 else libfsdp.fully_shard
    world = libfsdp.init()
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model)

    windows = tokens.to(world.device()).unfold(0, arguments.context, 1)
    finished = train(model.train(), windows, arguments)
    if finished and arguments.output:
        libfsdp.save_pretrained(arguments.output, model)
        if world.rank() == 0:
            for part in (model.config, model.generation_config, tokenizer):
                part.save_pretrained(arguments.output)
    if arguments.fsdp2:
        dist.destroy_process_group()
    sys.exit(0 if finished else 128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
