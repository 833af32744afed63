"""Fine-tunes a Hugging Face language model on a text file, and exports it.

torchrun --nproc-per-node 2 examples/finetune.py book.txt --output tuned
"""

import argparse
import dataclasses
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

Optimizers = dict[str, torch.optim.Optimizer]  # By their names in a checkpoint.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw8bit": libfsdp.optim.AdamW8bit,
    "adafactor": torch.optim.Adafactor,
}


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
    parser.add_argument("--optimizer", choices=[*OPTIMIZERS, "muon"], default="adamw")
    parser.add_argument(
        "--step-in-backward", action="store_true", help="free gradients; no clipping"
    )
    parser.add_argument("--quantize-communication", action="store_true", help="send int8")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train only adapters")
    parser.add_argument("--quantize-base", action="store_true", help="keep frozen layers in 4 bits")
    parser.add_argument("--fsdp2", action="store_true", help="use PyTorch's FSDP2, to compare")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.context - 1) < 1:
        parser.error("expected at least 1 step, 1 window and 2 tokens a window")
    if arguments.checkpoint_every < 1:
        parser.error("expected at least 1 step between checkpoints")
    if arguments.fsdp2 and (arguments.output or arguments.checkpoint_dir):
        parser.error("only libfsdp saves and exports")
    savings = arguments.step_in_backward, arguments.quantize_communication, arguments.quantize_base
    if arguments.fsdp2 and (any(savings) or arguments.optimizer in ("adamw8bit", "muon")):
        parser.error("only libfsdp steps in backward, quantizes, and has those optimizers")
    if arguments.lora < arguments.quantize_base:
        parser.error("expected a positive rank for --lora, which --quantize-base needs")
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


def layers_of(model: Any) -> list[torch.nn.Module]:  # noqa: ANN401
    return [each for each in model.modules() if type(each).__name__ in model._no_split_modules]


def make_optimizers(model: torch.nn.Module, kind: str, rate: float) -> Optimizers:
    """Muon takes the layers' matrices, and AdamW the rest."""
    trained = [p for p in model.parameters() if p.requires_grad]
    if kind != "muon":
        return {"": OPTIMIZERS[kind](trained, rate)}
    matrices = {p for layer in layers_of(model) for p in layer.parameters() if p.dim() == 2}
    muon = libfsdp.optim.Muon(
        [p for p in trained if p in matrices], rate, adjust_lr_fn="match_rms_adamw"
    )
    rest = [p for p in trained if p not in matrices]
    return {"": torch.optim.AdamW([{"params": rest}], rate), "muon": muon}


def take_step(
    model: torch.nn.Module, optimizers: Optimizers, batch: torch.Tensor, in_backward: bool
) -> float:
    if in_backward:
        with libfsdp.step_in_backward(model, *optimizers.values()):
            (loss := model(input_ids=batch, labels=batch).loss).backward()
    else:
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers.values():
            optimizer.step()
    model.zero_grad()
    return libfsdp.mean_over_ranks(float(loss.detach()))


def train(model: torch.nn.Module, windows: torch.Tensor, arguments: argparse.Namespace) -> bool:
    """Returns False if a signal has ended it early."""
    optimizers = make_optimizers(model, arguments.optimizer, arguments.lr)
    torch.manual_seed(libfsdp.init().rank())
    folder, done = arguments.checkpoint_dir, 0
    if folder and (latest := libfsdp.latest_checkpoint(folder)):
        done = libfsdp.load_checkpoint(latest, model, optimizers).step or 0
        say(f"resuming from {latest}")
    with libfsdp.StopSignal() as sigterm:
        for step in range(done + 1, arguments.steps + 1):
            batch = windows[torch.randint(len(windows), (arguments.batch,))]
            loss = take_step(model, optimizers, batch, arguments.step_in_backward)
            say(f"step {step} loss {loss:.6f}")
            stops = sigterm.requested()
            if folder and (
                stops or step % arguments.checkpoint_every == 0 or step == arguments.steps
            ):
                libfsdp.save_checkpoint(
                    folder / f"step-{step}", model, optimizers, step=step, keep_last=2
                )
            if stops:
                say(f"stopped by SIGTERM after step {step}")
                return False
    return True


def shard(model: torch.nn.Module, arguments: argparse.Namespace) -> None:
    # libfsdp joins the job by itself. After a restart, `init_process_group` may read the addresses
    # that the dead ranks left in torchrun's store, and then it fails or hangs.
    whole = functools.partial(
        libfsdp.fully_shard, keep_matrices_whole=arguments.optimizer == "muon"
    )
    fully_shard = start_fsdp2() if arguments.fsdp2 else whole
    policy = libfsdp.MixedPrecisionPolicy()
    if arguments.quantize_communication:
        int8 = libfsdp.codecs.int8()
        policy = dataclasses.replace(
            policy, param_dtype=torch.float32, param_codec=int8, reduce_codec=int8
        )
    frozen = libfsdp.codecs.nf4() if arguments.quantize_base else None
    for layer in layers_of(model):
        fully_shard(layer, mp_policy=dataclasses.replace(policy, frozen_codec=frozen))
    fully_shard(model, mp_policy=policy)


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

    if arguments.lora:
        import peft  # Only this option needs it.

        torch.manual_seed(0)
        adapter = peft.LoraConfig(
            r=arguments.lora, lora_alpha=arguments.lora, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapter)
    shard(model, arguments)

    world = libfsdp.init()
    windows = tokens.to(world.device()).unfold(0, arguments.context, 1)
    finished = train(model.train(), windows, arguments)
    if finished and arguments.output and arguments.lora:
        if world.rank() == 0:
            model.save_pretrained(arguments.output)
    elif finished and arguments.output:
        libfsdp.save_pretrained(arguments.output, model)
        if world.rank() == 0:
            for part in (model.config, model.generation_config, tokenizer):
                part.save_pretrained(arguments.output)
    if arguments.fsdp2:
        dist.destroy_process_group()
    sys.exit(0 if finished else 128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
