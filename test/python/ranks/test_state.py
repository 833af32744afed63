import copy

import libfsdp
import pytest
import torch
from parity import (
    DEVICE,
    RANK,
    SIZE,
    Net,
    Run,
    assert_close,
    check_same,
    refused,
    same,
    sharded_net,
)

SHARDED = Run(sharded=True)


class Counting(torch.optim.Optimizer):
    """Its state has a Python number, and its options a string."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "flavor": "plain"})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                assert type(state["count"]) is int
                state["total"] = state.get("total", 0) + p.grad
                p -= group["lr"] * state["total"] / state["count"]


OPTIMIZERS = {
    "fused AdamW": lambda p, lr: torch.optim.AdamW(p, lr, fused=True),
    "tensor lr": lambda p, lr: torch.optim.Adam(p, torch.tensor(lr), maximize=lr > 0.01),
    "NAdam": torch.optim.NAdam,
    "SGD": torch.optim.SGD,
    "own": Counting,
}


def through_a_checkpoint(folder, source, target):
    libfsdp.save_checkpoint_async(folder / "saved", *source).wait()
    libfsdp.load_checkpoint(folder / "saved", *target)


def through_full_dicts(_, source, target):
    weights = libfsdp.full_state_dict(source[0], rank0_only=True)
    moments = libfsdp.full_optimizer_state_dict(*source, rank0_only=True)
    assert bool(weights) == (RANK == 0)
    libfsdp.load_state_dict(target[0], weights, rank0_only=True)
    libfsdp.load_optimizer_state_dict(*target, moments if RANK == 0 else None, rank0_only=True)


def through_sharded_dicts(_, source, target):
    libfsdp.load_state_dict(target[0], libfsdp.sharded_state_dict(source[0]))
    libfsdp.load_optimizer_state_dict(*target, libfsdp.sharded_optimizer_state_dict(*source))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("move", [through_a_checkpoint, through_full_dicts, through_sharded_dicts])
def test_training_resumes(folder, kind, move):
    def program(run):
        model = run.shard(Net(1))
        optimizer = OPTIMIZERS[kind](model.parameters(), 0.02)
        run.train(model, optimizer, steps=2)
        if run.sharded:
            source = model, optimizer
            model = run.shard(Net(1), **({} if move is through_sharded_dicts else {"units": ()}))
            optimizer = OPTIMIZERS[kind](model.parameters(), 0.001)
            run.train(model, optimizer, steps=1)
            move(folder, source, (model, optimizer))
        return run.train(model, optimizer, steps=2)

    check_same(program)


def test_a_checkpoint_holds_several_objects_and_values(folder):
    model, draws = sharded_net(), torch.Generator(DEVICE).manual_seed(RANK)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    models = {"model": SHARDED.train(model, optimizer), "ema": copy.deepcopy(model)}
    values = {"scheduler": scheduler.state_dict(), "mixed": [None, (1, "é\udcff"), {}, [True]]}
    for step in range(3):
        libfsdp.save_checkpoint(
            folder / f"step-{step}",
            models,
            optimizer,
            step=step,
            values=values,
            rank_values={"own": torch.tensor(RANK)},
            generators={"draws": draws},
            keep_last=2,
        )
    assert sorted(path.name for path in folder.iterdir()) == ["step-1", "step-2"]
    expected = torch.rand(2), torch.rand(2, generator=draws)

    plain = {"model": Net(), "ema": Net()}
    latest = libfsdp.latest_checkpoint(folder)
    libfsdp.load_checkpoint(latest, plain)
    assert_close(dict(plain["ema"].state_dict()), libfsdp.full_state_dict(model))
    loaded = libfsdp.load_checkpoint(latest, models, optimizer, generators={"draws": draws})
    assert (loaded.step, loaded.saved_ranks, loaded.rank_values) == (2, SIZE, {"own": RANK})
    assert repr(loaded.values["mixed"]) == repr(values["mixed"])
    assert loaded.values["scheduler"] == scheduler.state_dict()
    assert_close((torch.rand(2), torch.rand(2, generator=draws)), expected)


def test_bad_state_is_refused(folder):
    model, cycle = sharded_net(), []
    cycle.append(cycle)
    for value in [{1, 2}, 2**64, cycle, {(1,): 2}, [torch.ones(1)]]:
        with pytest.raises(libfsdp.UsageError, match="can't save value 'bad'"):
            libfsdp.save_checkpoint(folder / "saved", model, values={"bad": value})
    assert libfsdp.latest_checkpoint(folder) is None
    with pytest.raises(libfsdp.CheckpointError, match="absent"):
        libfsdp.load_checkpoint(folder / "absent", model)
    with refused("'epoch' in the state dict"):
        libfsdp.load_state_dict(model, {"epoch": 3})
    report = libfsdp.load_state_dict(model, {"extra": torch.ones(1)}, strict=False)
    assert (report.unexpected, report.missing[0]) == (["extra"], "scale")
    optimizer = torch.optim.SGD(model.parameters())
    with refused(r"optimizer\.load_state_dict"):
        libfsdp.load_optimizer_state_dict(model, optimizer, optimizer.state_dict())


@same
def test_an_ema(run):
    model = run.shard(Net())
    average = copy.deepcopy(model)
    run.train(model)
    if run.sharded:
        libfsdp.update_ema(average, model, 0.75)
    else:
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new, 0.25)
    return average


def test_a_model_folder_with_other_names(folder):
    model = SHARDED.train(sharded_net())
    libfsdp.save_pretrained(folder, model, dtype=torch.float32, rename="net.{}".format)
    other = sharded_net()
    libfsdp.load_pretrained(folder, other, rename="net.{}".format)
    rounded = {name: t.float().double() for name, t in libfsdp.full_state_dict(model).items()}
    assert_close(libfsdp.full_state_dict(other), rounded, 0)
