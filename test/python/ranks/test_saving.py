"""What a save may touch, and that it holds all of `state_dict()`."""

import copy
import resource
import signal
from pathlib import Path

import libfsdp
import pytest
import torch
from parity import RANK, WIDTH, Block, Run, assert_close, check_same, refused, sharded_net
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

SHARDED = Run(sharded=True)


def names_in(folder):
    names = sorted(path.name for path in folder.iterdir())
    libfsdp.collectives.barrier()
    return names


def test_saves_keep_to_their_own_files_and_series(folder):
    model = sharded_net()
    optimizer = torch.optim.SGD(model.parameters())
    for step in (30, 10, 20):
        libfsdp.save_checkpoint(folder / f"a-{step}", model, optimizer, step=step, keep_last=1)
        libfsdp.save_checkpoint(folder / f"b-{step}", model, step=step, keep_last=2)
        if step == 30 and RANK == 0:
            (folder / "a-30/rank-4.safetensors").write_text("mine")
    assert names_in(folder) == ["a-20", "a-30", "b-10", "b-20"]
    assert libfsdp.latest_checkpoint(folder) == folder / "a-20"
    with pytest.raises(libfsdp.CheckpointError, match=r"holds 'rank-4\.safetensors'"):
        libfsdp.save_checkpoint(folder / "a-30", model)
    assert names_in(folder / "a-30") == ["rank-4.safetensors"]


@pytest.mark.parametrize("call", ["save_checkpoint", "save_checkpoint_async", "load_checkpoint"])
def test_a_dropped_save_that_failed_is_heard(folder, call):
    model = sharded_net()
    libfsdp.save_checkpoint(folder / "good", model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if RANK == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        libfsdp.save_checkpoint_async(folder / "lost", model)
        with pytest.raises(libfsdp.CheckpointError, match=r"background save failed.*lost"):
            getattr(libfsdp, call)(folder / "good", model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    libfsdp.load_checkpoint(folder / "good", model)
    assert names_in(folder) == ["good"]


def test_a_refused_torch_save_leaves_the_file_whole(folder):
    model, file = sharded_net(), folder / str(RANK)
    torch.save([1], file)
    Run(sharded=True).loss(model).backward()
    own = model.head.weight.grad * (1 + RANK)
    model.zero_grad()  # So that no rank can work it out again by itself.
    with refused("calling torch.save"):
        torch.save(own, file)
    assert torch.load(file) == [1]


class Warming(nn.Linear):
    """Its output depends on extra state, on what its hooks save, and on what a load recomputes."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls, self.shift, self.gain, self.doubled = 0, torch.zeros(WIDTH), 1.0, 2.0
        self.register_state_dict_post_hook(self.save_gain)
        self.register_load_state_dict_pre_hook(self.load_gain)
        self.register_load_state_dict_post_hook(self.double_gain)

    def advance(self):
        self.calls += 1
        self.shift = self.shift + 0.1
        self.gain *= 0.9
        self.doubled = 2 * self.gain

    def forward(self, x):
        return super().forward(x) * self.doubled / (1 + self.calls) + self.shift

    def get_extra_state(self):
        return {"calls": self.calls, "rest": (self.shift, [b"\xff", 2**80, None])}

    def set_extra_state(self, state):
        self.calls, (self.shift, oddities) = state["calls"], state["rest"]
        assert (type(state["rest"]), oddities) == (tuple, [b"\xff", 2**80, None])

    @staticmethod
    def save_gain(module, state, prefix, _):
        state[prefix + "gain"] = torch.tensor(module.gain)
        state[prefix + "kernel"] = state.pop(prefix + "weight").t()

    @staticmethod
    def load_gain(module, state, prefix, *_):
        module.gain = state.pop(prefix + "gain").item()
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()

    @staticmethod
    def double_gain(module, _):
        module.doubled = 2 * module.gain


class Decaying(torch.optim.Optimizer):
    """It has state under a name, beside its state, in a hook, and a field that stays None."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.scale, self.boost = 1.0, 1.0
        self.register_state_dict_post_hook(lambda own, state: state.update(boost=own.boost))
        self.register_load_state_dict_pre_hook(
            lambda own, state: setattr(own, "boost", state["boost"])
        )

    def state_dict(self):
        return super().state_dict() | {"scale": self.scale}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.scale = state["scale"]

    @torch.no_grad()
    def step(self):
        shared = self.state["shared"]
        shared["steps"] = shared.get("steps", torch.tensor(0)) + 1
        self.scale, self.boost = self.scale * 0.9, self.boost * 1.2
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state.update(total=torch.zeros_like(p), unused=None)
            assert state["unused"] is None
            state["total"] += p.grad
            p -= state["total"] * (0.1 * self.scale * self.boost / shared["steps"].item())


def warming_net(run, wrap=lambda layer: layer, **options):
    return run.shard(nn.Sequential(Block(), wrap(Warming())), (Block, Warming), **options)


def train(run, model, optimizer, steps):
    (warming,) = (module for module in model.modules() if isinstance(module, Warming))
    return run.train(model, optimizer, steps=steps, before_step=warming.advance)


def through_a_checkpoint(folder, source, target):
    libfsdp.save_checkpoint_async(folder, {"net": source[0]}, source[1], values={"a": 1}).wait()
    assert libfsdp.load_checkpoint(folder, {"net": target[0]}, target[1]).values == {"a": 1}


def through_full_dicts(_, source, target):
    weights = libfsdp.full_state_dict(source[0], rank0_only=True)
    moments = libfsdp.full_optimizer_state_dict(*source, rank0_only=True)
    assert bool(weights) == ("extra_state" in moments) == (RANK == 0)
    libfsdp.load_state_dict(target[0], weights, rank0_only=True)
    libfsdp.load_optimizer_state_dict(*target, moments, rank0_only=True)


def through_sharded_dicts(_, source, target):
    libfsdp.load_state_dict(target[0], libfsdp.sharded_state_dict(source[0]))
    libfsdp.load_optimizer_state_dict(*target, libfsdp.sharded_optimizer_state_dict(*source))


@pytest.mark.parametrize("move", [through_a_checkpoint, through_full_dicts, through_sharded_dicts])
def test_training_resumes_with_all_its_extra_state(folder, move):
    def program(run):
        model = warming_net(run)
        optimizer = Decaying(model.parameters())
        train(run, model, optimizer, 3)
        if run.sharded:
            source, model = (model, optimizer), warming_net(run)
            optimizer = Decaying(model.parameters())
            move(folder, source, (model, optimizer))
        train(run, model, optimizer, 2)
        return list(model.parameters())

    check_same(program)


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_extra_state_has_the_plain_names_and_rounds_no_weight(folder, wrap):
    plain = nn.Sequential(Block(), Warming())
    plain[1].advance()
    expected = {name: p.detach().clone() for name, p in plain.named_parameters()}
    libfsdp.save_checkpoint(folder, {"plain": plain, "sharded": sharded_net()})
    bf16 = libfsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = warming_net(SHARDED, wrap, mp_policy=bf16)
    libfsdp.load_checkpoint(folder, {"plain": model})
    state = libfsdp.full_state_dict(model)
    assert (state.pop("1._extra_state")["calls"], state.pop("1.gain")) == (1, 0.9)
    assert_close(state, expected, 0)


def test_each_rank_gets_its_own_extra_state_back(folder):
    model, plain = SHARDED.shard(Warming()), Warming()
    model.calls = 10 + RANK
    libfsdp.save_checkpoint(folder, model, rank_values={"a": RANK})
    model.calls = 0
    assert libfsdp.load_checkpoint(folder, model).rank_values == {"a": RANK}
    libfsdp.load_checkpoint(folder, plain)
    assert (model.calls, plain.calls) == (10 + RANK, 10)


def test_state_that_was_absent_is_absent_afterwards(folder):
    model = warming_net(SHARDED)
    optimizer = Decaying(model.parameters())
    libfsdp.save_checkpoint(folder, model, optimizer)
    train(SHARDED, model, optimizer, 1)
    libfsdp.load_checkpoint(folder, model, optimizer)
    assert (dict(optimizer.state), optimizer.scale, model[1].calls) == ({}, 1, 0)


def test_extra_state_that_does_not_fit_is_named(folder):
    warming, linear = SHARDED.shard(Warming()), SHARDED.shard(nn.Linear(WIDTH, WIDTH))
    before = libfsdp.full_state_dict(linear)
    libfsdp.save_checkpoint(folder / "warming", warming)
    libfsdp.save_checkpoint(folder / "linear", linear)
    with refused("unexpected: '_extra_state'"):
        libfsdp.load_checkpoint(folder / "warming", linear)
    assert_close(libfsdp.full_state_dict(linear), before, 0)
    with refused("missing: '_extra_state', 'gain'"):
        libfsdp.load_checkpoint(folder / "linear", warming)
    with refused("lacks '_extra_state'"):
        libfsdp.load_state_dict(warming, before)
    report = libfsdp.load_checkpoint(folder / "warming", linear, strict=False)
    assert report.unexpected == ["_extra_state", "gain"]

    linear.register_state_dict_post_hook(lambda _, state, *__: state.update(note=1))
    libfsdp.save_checkpoint(folder / "linear", linear)
    with refused("doesn't take 'note'"):
        libfsdp.load_checkpoint(folder / "linear", linear)


def test_what_cannot_be_saved_is_refused_by_name(folder):
    model = SHARDED.shard(nn.Linear(WIDTH, WIDTH))
    rows = next(model.parameters()).detach() * 2
    for key, value in [("odd", {1, 2}), ("odd", [rows]), ("bias", torch.ones(WIDTH))]:
        entry = {key: value}
        with model.register_state_dict_post_hook(lambda _, state, *__, e=entry: state.update(e)):
            for save in (libfsdp.save_checkpoint, libfsdp.save_pretrained):
                with refused(f"can't save '{key}'"):
                    save(folder, model)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state["rows"] = rows
    with refused(r"can't save 'state\.rows'"):
        libfsdp.save_checkpoint(folder, model, optimizer)
    assert names_in(folder) == []
    weights = {"weight": "weight", "bias": "bias"}
    libfsdp.save_pretrained(folder, SHARDED.shard(Warming()), rename=weights.get)
    assert names_in(folder) == ["model.safetensors"]


def test_format_1_opens_and_leaves_extra_state_alone():
    class Counted(nn.Linear):
        calls = 7

        def get_extra_state(self):
            return self.calls

        def set_extra_state(self, state):
            self.calls = state

    model = SHARDED.shard(Counted(2, 3))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state["mine"] = {"step": torch.tensor(3.0)}
    sample = Path(__file__).parents[2] / "state/version-1"
    assert libfsdp.load_checkpoint(sample, model, optimizer).step == 1
    assert (model.calls, optimizer.state["mine"]["step"]) == (7, 3)
    assert_close(libfsdp.full_state_dict(model)["weight"], torch.arange(6.0).view(3, 2) - 0.5, 1e-6)


def test_copies_follow_the_extra_state():
    model, plain = warming_net(SHARDED), nn.Sequential(Block(), Warming())
    average = copy.deepcopy(model)
    model[1].advance()
    libfsdp.update_ema(average, model, 0.5)
    libfsdp.refresh_copy(plain, model, rank=1)
    assert (average[1].calls, plain[1].calls) == (1, int(RANK == 1))
