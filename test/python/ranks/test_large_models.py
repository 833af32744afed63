import libfsdp
import pytest
import torch
from libfsdp import CPUOffloadPolicy, MixedPrecisionPolicy, wrap
from parity import (
    DEVICE,
    RANK,
    SIZE,
    WIDTH,
    Block,
    Net,
    Run,
    assert_close,
    check_same,
    refused,
    same,
)
from torch import nn


@same
def test_offload_with_stock_clipping(run):
    model = run.shard(Net(), offload_policy=CPUOffloadPolicy())
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
    return run.train(
        model, optimizer, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    )


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(WIDTH, WIDTH)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(self.last(x) + self.shift)

    def reset_parameters(self):
        nn.init.trunc_normal_(self.scale)
        self.shift.copy_(torch.arange(WIDTH))


def on_meta(run, **options):
    with torch.device("meta"):
        return run.shard(Tied(), **options)


def test_a_meta_model_is_initialized_after_to_empty():
    def program(run):
        model = on_meta(run).to_empty(device=DEVICE) if run.sharded else Tied()
        torch.manual_seed(3)
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        return run.train(model)

    check_same(program)


@pytest.mark.parametrize("how", ["assign", "checkpoint"])
def test_a_meta_model_is_loaded(how, folder):
    plain = Tied()
    libfsdp.save_checkpoint(folder / "saved", source := Run(sharded=True).shard(plain))
    expected = dict(libfsdp.full_state_dict(source))
    model = on_meta(Run(sharded=True), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with refused("no values yet.*meta device"):
        model(torch.zeros(WIDTH))
    if how == "assign":
        model.load_state_dict(expected, assign=True)
    else:
        with refused("'shift'.*meta device"):
            libfsdp.load_checkpoint(folder / "saved", model)
        libfsdp.load_checkpoint(folder / "saved", model.to_empty(device=DEVICE))
    assert_close(dict(libfsdp.full_state_dict(model)), expected, 0)
    assert model(torch.zeros(WIDTH)).isfinite().all()


def test_the_estimate_of_a_meta_model_is_within_5_percent():
    world = libfsdp.init(group=torch.distributed.new_group())  # A report covers all of its world.
    options = {
        "auto_wrap": wrap.by_type(Block),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    }
    with torch.device("meta"):
        model = Net(depth=6)
    estimate = libfsdp.estimate_memory(model, SIZE, backend=world.backend(), **options)
    libfsdp.fully_shard(model, world=world, **options).to_empty(device=DEVICE)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.1)
    world.reset_peak_stats()
    optimizer = torch.optim.AdamW(model.parameters())
    Run(sharded=True).train(model, optimizer)
    report = libfsdp.memory_report(model, optimizer)
    totals = libfsdp.collectives.all_gather(torch.tensor([report.peak.total]))
    assert totals.max().item() == pytest.approx(estimate.total, rel=0.05), (RANK, report, estimate)
    assert report.current.optimizer == 2 * sum(p.to_local().nbytes for p in model.parameters())
