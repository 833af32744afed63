"""torchtitan's own trainer, on its Llama 3 debug model and a small Qwen3 with experts."""

import dataclasses
import functools
import importlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from jobs import (
    BATCH,
    LENGTH,
    SAVED_STEP,
    STEPS,
    Job,
    Result,
    assert_same_losses,
    check_same_losses,
    run,
    samples,
)

# torchtitan imports these for its own data sets, logs and GPU kernels, which go unused here.
UNUSED = [
    "datasets",
    "datasets.distributed",
    "torch.utils.tensorboard",
    "triton",
    "triton.language",
]
importlib.import_module("torch._inductor.lowering")  # It must see that there is no Triton.
sys.modules |= {name: mock.MagicMock() for name in UNUSED if name not in sys.modules}
with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
    from torchtitan.config import ConfigManager
    from torchtitan.models import llama3, moe, qwen3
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
    # Its router counts integers with a kernel that only GPUs have, and sorts them with another.
    histc, permute = torch.histc, moe.utils.generate_permute_indices
    torch.histc = lambda values, **options: histc(values.float(), **options).to(values.dtype)
    moe.utils.generate_permute_indices = functools.partial(permute, use_cpu=True)


class Batches:
    """Its state is the number of samples that all ranks have had, so any number can resume."""

    def __init__(self, dp_world_size, dp_rank, tokenizer, job_config):
        self.ranks, self.rank, self.position = dp_world_size, dp_rank, 0
        self.size = job_config.training.local_batch_size * dp_world_size

    def __iter__(self):
        for batch in samples()[self.position :].split(self.size):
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
SMALL_MIXTURE = qwen3.Qwen3ModelArgs(
    vocab_size=64,
    dim=32,
    n_layers=2,
    n_heads=4,
    n_kv_heads=2,
    head_dim=8,
    moe_enabled=True,
    moe_inter_dim=4,
    moe_args=moe.MoEArgs(num_experts=2, num_shared_experts=0, use_grouped_mm=False),
)
register_train_spec(
    "qwen3",
    dataclasses.replace(
        qwen3.get_train_spec(),
        model_args={"debugmodel": SMALL_MIXTURE},
        build_dataloader_fn=Batches,
        build_tokenizer_fn=None,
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


@pytest.mark.parametrize(
    "options",
    [
        ["--parallelism.tensor_parallel_degree=2"],
        ["--model.name=qwen3", "--parallelism.expert_parallel_degree=2"],
    ],
    ids=["tensor", "expert"],
)
def test_a_mesh_of_2_by_2_resumes_on_3_ranks(tmp_path, options):
    """The experts are fewer than the ranks, so torchtitan shards them along dim 1."""

    def program(job):
        copies = 2 if job.ranks == 4 and "tensor" in options[0] else job.ranks
        size = f"--training.local_batch_size={BATCH // copies}"
        return train(job, [*(options if job.ranks == 4 else options[:-1]), size])

    expected = run(program, Job(1, tmp_path / "reference"), uses_libfsdp=False)
    assert_same_losses(run(program, Job(4, tmp_path / "ours"), uses_libfsdp=True), expected)
    resumed = run(program, Job(3, tmp_path / "ours", resumes=True), uses_libfsdp=True)
    assert_same_losses(resumed, expected[SAVED_STEP:])
