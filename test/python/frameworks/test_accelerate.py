"""A loop of the user's own, with Accelerate's FSDP2 plugin."""

import functools

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from hugging_face import accept_cpus, dataset, save_llama
from jobs import BATCH, SAVED_STEP, Result, check_same_losses, mean_over_ranks
from transformers import LlamaForCausalLM

MICROBATCHES = 2


def train(job, pretrained, dtype=torch.float32, mixed_precision="no", **options):
    accept_cpus()
    accelerator = Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
        ),
        mixed_precision=mixed_precision,
        gradient_accumulation_steps=MICROBATCHES,
    )
    model = LlamaForCausalLM.from_pretrained(pretrained, dtype=dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(dataset(), BATCH // MICROBATCHES // job.ranks)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if job.resumes:
        accelerator.load_state(job.folder / "state")
        loader = accelerator.skip_first_batches(loader, SAVED_STEP * MICROBATCHES)

    losses, total = [], 0
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        total += mean_over_ranks(loss) / MICROBATCHES
        if accelerator.sync_gradients:
            losses.append(total)
            total = 0
            if len(losses) == SAVED_STEP and not job.resumes:
                accelerator.save_state(job.folder / "state")
    accelerator.save_model(model, job.folder / "final")
    return Result(model, losses)


def test_sharded_state_with_activation_checkpointing(tmp_path):
    program = functools.partial(
        train,
        pretrained=save_llama(tmp_path / "llama"),
        state_dict_type="SHARDED_STATE_DICT",
        activation_checkpointing=True,
    )
    check_same_losses(program, tmp_path, exports=True)


def test_full_state_with_tied_weights_that_only_rank_0_loads(tmp_path):
    program = functools.partial(
        train,
        pretrained=save_llama(tmp_path / "llama", tied=True),
        state_dict_type="FULL_STATE_DICT",
        cpu_ram_efficient_loading=True,
    )
    check_same_losses(program, tmp_path, exports=True)


def test_mixed_precision_with_upcast_weights(tmp_path):
    """Three ranks would round their gradients to other bfloat16 numbers than two."""
    program = functools.partial(
        train,
        pretrained=save_llama(tmp_path / "llama"),
        dtype=torch.bfloat16,
        mixed_precision="bf16",
    )
    check_same_losses(program, tmp_path, resumed_ranks=2, exports=True)
