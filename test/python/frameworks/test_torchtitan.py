"""torchtitan's own trainer, on its Llama 3 debug model."""

import dataclasses
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from jobs import BATCH, LENGTH, SAVED_STEP, STEPS, Result, check_same_losses, samples

# torchtitan imports these for its own data sets, logs and expert kernels, which go unused here.
UNUSED = [
    "datasets",
    "datasets.distributed",
    "torch.utils.tensorboard",
    "torchtitan.models.moe.kernels",
]
sys.modules |= {name: mock.MagicMock() for name in UNUSED if name not in sys.modules}
with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan.config import ConfigManager
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer
for name in UNUSED:
    if isinstance(sys.modules[name], mock.MagicMock):
        del sys.modules[name]

MICROBATCHES = 2


def accept_cpus():
    """torchtitan puts each rank on the device of its number, and reports that device's memory."""
    os.environ["LOCAL_RANK"] = "0"
    torch.cpu.current_device = lambda: 0
    torch.cpu.get_device_name = lambda _: "CPU"
    torch.cpu.get_device_properties = lambda _: SimpleNamespace(total_memory=1)
    torch.cpu.memory_stats = lambda _: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None


class Batches:
    """Its state is the number of samples that all ranks have had, so any number can resume."""

    def __init__(self, dp_world_size, dp_rank, tokenizer, job_config):
        self.ranks, self.rank, self.position = dp_world_size, dp_rank, 0

    def __iter__(self):
        for batch in samples()[self.position :].split(BATCH // MICROBATCHES):
            self.position += len(batch)
            tokens = batch.chunk(self.ranks)[self.rank]
            yield {"input": tokens[:, :-1]}, tokens[:, 1:]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


register_train_spec(
    "llama3",
    dataclasses.replace(
        llama3.get_train_spec(), build_dataloader_fn=Batches, build_tokenizer_fn=None
    ),
)


def make_trainer(job, *options):
    accept_cpus()
    arguments = f"""
        --model.name=llama3 --model.flavor=debugmodel --debug.seed=0 --metrics.log_freq=1
        --training.steps={STEPS} --training.seq_len={LENGTH - 1}
        --training.global_batch_size={BATCH}
        --training.local_batch_size={BATCH // MICROBATCHES // job.ranks}
        --training.mixed_precision_param=float32 --lr_scheduler.warmup_steps=2
        --checkpoint.enable --checkpoint.interval={SAVED_STEP} --checkpoint.keep_latest_k=0
    """.split()
    config = ConfigManager().parse_args([*arguments, f"--job.dump_folder={job.folder}", *options])
    return Trainer(config)


def train(job, options=()):
    resuming = [f"--checkpoint.load_step={SAVED_STEP}"] if job.resumes else []
    trainer = make_trainer(job, *options, *resuming)
    log = trainer.metrics_processor.log = mock.Mock(wraps=trainer.metrics_processor.log)
    trainer.train()
    trainer.close()
    return Result(trainer.model_parts[0], [call.args[1] for call in log.call_args_list])


def test_the_debug_model(tmp_path):
    """Its FSDP2 needs a reduction that Gloo lacks, so the reference is one process."""
    check_same_losses(train, tmp_path, reference_ranks=1)
