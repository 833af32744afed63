"""PyTorch's optimizers, schedulers, autocast, gradient scaler and checkpointing."""

import inspect

import libfsdp
import pytest
import torch
from parity import DEVICE, WIDTH, Block, Net, batch, check_same, refused, same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "Adagrad": {"weight_decay": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "ASGD": {"t0": 1},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
}
KINDS = [
    (name, kind)
    for name in OPTIMIZERS
    for kind in ["loop", "foreach", "fused"]
    if kind == "loop" or kind in inspect.signature(getattr(torch.optim, name)).parameters
]


@pytest.mark.parametrize(("name", "kind"), KINDS)
def test_an_optimizer_with_a_scheduler(name, kind):
    def program(run):
        model = run.shard(Net(1))
        how = {"foreach": False} if kind == "loop" else {kind: True}
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.01, **OPTIMIZERS[name], **how)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for _ in range(3):
            run.train(model, optimizer, steps=1)
            scheduler.step()
        if name == "Rprop":  # It indexes with a mask, and a zero-dim one is read as a number.
            model.scale.grad = None
        before = libfsdp.init().stats()
        optimizer.step()
        assert libfsdp.init().stats() == before
        return model

    check_same(program)


@pytest.mark.parametrize("name", ["LBFGS", "Adafactor", "Muon"])
def test_an_optimizer_that_needs_whole_matrices(name):
    def program(run):
        model = run.shard(Net(1))
        trained = [p for p in model.parameters() if p.dim() == 2 or name != "Muon"]
        options = {"max_iter": 3} if name == "LBFGS" else {}
        optimizer = getattr(torch.optim, name)(trained, 0.05, **options)

        def closure():
            optimizer.zero_grad()
            (loss := model(batch(0)).square().mean()).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
        if run.sharded and name != "LBFGS":
            state = libfsdp.full_optimizer_state_dict(model, optimizer)
            optimizer = getattr(torch.optim, name)(trained)
            libfsdp.load_optimizer_state_dict(model, optimizer, state)
        optimizer.step(closure)
        return model

    check_same(program)


def test_autocast(single_precision):
    def program(run):
        model = run.shard(Net())
        for rank in run.ranks:  # One at a time, since autocast sums a weight's gradients in bf16.
            with torch.autocast(DEVICE, torch.bfloat16):
                output = model(batch(rank))
            assert output.dtype == torch.bfloat16
            output.float().square().mean().backward()
        for parameter in model.parameters():
            parameter.grad /= len(run.ranks)
        return model

    check_same(program, 1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_a_step_if_one_gradient_overflows(single_precision, fused):
    def program(run):
        model, scales = run.shard(Net()), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
        for step in range(3):
            optimizer.zero_grad()
            overflow = model.head.bias.sum() * (float("inf") if step == 1 else 0)
            scaler.scale(run.loss(model, step) + overflow).backward()
            before = libfsdp.init().stats()["all_reduce_bytes"]
            scaler.step(optimizer)
            assert libfsdp.init().stats()["all_reduce_bytes"] - before <= 4
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512]
        return model

    check_same(program, 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_activation_checkpointing(reentrant, where):
    class Inside(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def program(run):
        model = Net()
        model.blocks = nn.Sequential(
            *(Block() if where == "around" else Inside() for _ in range(3))
        )
        run.shard(model)

        def forward(x):
            x = model.first(x)
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant) if where == "around" else block(x)
            return model.head(x)

        return run.train(model, loss=lambda step: run.loss(forward, step))

    check_same(program)


@same
def test_a_checkpoint_wrapper_keeps_the_plain_names(run):
    model = Net()
    if run.sharded:
        model.blocks[0] = libfsdp.fully_shard(checkpoint_wrapper(model.blocks[0]))
        libfsdp.fully_shard(model)
    return run.whole(run.train(model))[0]


def raw(weight):
    """What a kernel sees: the memory, with no dispatcher between."""
    if DEVICE == "sim":  # DLPack has no code for it.
        return torch.empty(0, device=weight.device).set_(weight.untyped_storage(), 0, weight.shape)
    return torch.from_dlpack(weight.detach())


class RawScale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * raw(weight)

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad * raw(weight), (grad * x).sum(0)


class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return {"output": [RawScale.apply(x, self.weight)]}

    other = forward


@same
def test_a_kernel_that_reads_raw_pointers(run):
    model = run.shard(nn.ModuleList(Raw() for _ in range(6)), Raw)
    if run.sharded:
        with refused("Call the unit's module itself"):
            model[0].other(batch(0))
    libfsdp.register_fsdp_forward_method(model[0], "other")

    def forward(x):
        for function in [model[0].other, *model[1:]]:
            x = function(x)["output"][0]
        return x

    return run.train(model, loss=lambda step: run.loss(forward, step))
