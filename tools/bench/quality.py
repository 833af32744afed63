"""One rank that trains the GPT on the manual's text, with and without each lossy saving."""

import statistics
import sys
from pathlib import Path

import libfsdp
import torch
from gpt import Gpt

STEPS, CONTEXT, BATCH = 500, 32, 4
TOLERANCE = 0.01


def final_loss(kind: type[torch.optim.Optimizer], policy: libfsdp.MixedPrecisionPolicy) -> float:
    """The mean over the last tenth of the steps."""
    pages = sorted(Path(__file__).parents[2].glob("docs/*.md"))
    text = torch.tensor(list(b"".join(page.read_bytes() for page in pages)))
    windows, world = text.unfold(0, CONTEXT + 1, 1), libfsdp.init()
    model = Gpt(128, 2, CONTEXT)
    torch.manual_seed(0)
    model.initialize()
    libfsdp.fully_shard(model, auto_wrap=libfsdp.wrap.by_name("blocks.*"), mp_policy=policy)
    optimizer = kind(model.parameters(), 1e-3)  # type: ignore[arg-type]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, STEPS, cycle_momentum=False)
    draws, losses = torch.Generator().manual_seed(world.rank()), []
    for _ in range(STEPS):
        loss = model(
            windows[torch.randint(len(windows), (BATCH,), generator=draws)].to(world.device())
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return libfsdp.mean_over_ranks(statistics.fmean(losses[-STEPS // 10 :]))


def main() -> None:
    policy, adamw = libfsdp.MixedPrecisionPolicy, torch.optim.AdamW
    exact, rounded = final_loss(adamw, policy()), final_loss(adamw, policy(torch.bfloat16))
    rows = {"8-bit AdamW, against fp32": (final_loss(libfsdp.optim.AdamW8bit, policy()), exact)}
    for codec in (libfsdp.codecs.int8(), libfsdp.codecs.fp8()):
        coded = policy(torch.bfloat16, param_codec=codec, reduce_codec=codec)
        rows[f"{codec.name()} collectives, against bf16"] = final_loss(adamw, coded), rounded
    if libfsdp.init().rank() == 0:
        print(f"\n| After {STEPS} steps | Loss | Without | Difference |\n" + "|---" * 4 + "|")
        for name, (found, expected) in rows.items():
            print(f"| {name} | {found:.4f} | {expected:.4f} | {found / expected - 1:+.2%} |")
    if not all(abs(found / expected - 1) <= TOLERANCE for found, expected in rows.values()):
        sys.exit(f"bench: a loss is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
