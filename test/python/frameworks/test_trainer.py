"""`transformers.Trainer` with PEFT. It shards through Accelerate, unless `from_pretrained` has."""

import peft
import pytest
import torch
from hugging_face import accept_cpus, dataset, save_llama
from jobs import BATCH, SAVED_STEP, STEPS, Result, check_same_losses
from transformers import LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

MICROBATCHES = 2


def make_arguments(job, **options):
    accept_cpus()
    return TrainingArguments(
        job.folder,
        max_steps=STEPS,
        logging_steps=1,
        learning_rate=0.02,
        max_grad_norm=0.05,
        per_device_train_batch_size=BATCH // MICROBATCHES // job.ranks,
        gradient_accumulation_steps=MICROBATCHES,
        train_sampling_strategy="sequential",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **options,
    )


def train_lora(job, model, arguments):
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
    trainer = Trainer(peft.get_peft_model(model, adapter), arguments, train_dataset=dataset())
    trainer.train(str(job.folder / f"checkpoint-{SAVED_STEP}") if job.resumes else None)
    trainer.save_model(job.folder / "final")
    losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return Result(trainer.model, losses[SAVED_STEP * job.resumes :])


@pytest.mark.parametrize(
    "config",
    [
        {"state_dict_type": "FULL_STATE_DICT", "cpu_ram_efficient_loading": True},
        {"state_dict_type": "SHARDED_STATE_DICT", "activation_checkpointing": True},
    ],
    ids=["full", "sharded"],
)
def test_lora(tmp_path, config):
    pretrained = save_llama(tmp_path / "llama")

    def program(job):
        arguments = make_arguments(job, fsdp=True, fsdp_config=config, save_steps=SAVED_STEP)
        return train_lora(job, LlamaForCausalLM.from_pretrained(pretrained), arguments)

    # With a sharded state, `save_model` writes nothing.
    check_same_losses(program, tmp_path, exports=config["state_dict_type"] == "FULL_STATE_DICT")


def test_lora_on_a_model_that_is_sharded_as_it_loads(tmp_path):
    """The Trainer can't resume such a model."""
    pretrained = save_llama(tmp_path / "llama", tied=True)

    def program(job):
        arguments = make_arguments(
            job,
            save_strategy="no",
            accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": True}},
        )
        sharding = DistributedConfig(fsdp_size=job.ranks)
        model = LlamaForCausalLM.from_pretrained(pretrained, distributed_config=sharding)
        return train_lora(job, model, arguments)

    check_same_losses(program, tmp_path, resumed_ranks=None, exports=True)
