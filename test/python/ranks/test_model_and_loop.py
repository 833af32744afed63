import gc

import libfsdp
import pytest
import torch
from parity import (
    RANK,
    WIDTH,
    Block,
    Net,
    Run,
    assert_close,
    batch,
    check_same,
    refused,
    same,
    sharded_net,
)
from torch import nn


@same
def test_an_embedding_and_a_head_share_a_weight_across_units(run):
    model = nn.Sequential(nn.Embedding(11, WIDTH), Block(), nn.Linear(WIDTH, 11))
    model[2].weight = model[0].weight
    run.shard(model, (nn.Embedding, Block))
    assert len(list(model.parameters())) == 7
    tokens = torch.arange(4)
    return run.train(model, loss=lambda _: run.mean(lambda r: model(tokens + r).square().mean()))


@same
def test_weights_are_tied_after_sharding(run):
    model = run.shard(Net())
    model.blocks[1].up.weight = model.blocks[0].up.weight
    assert model.blocks[1].up.weight.shape == (13, WIDTH)
    return run.train(model)


@same
def test_zero_dim_one_row_and_empty_parameters(run):
    model = Net()
    model.empty = nn.Parameter(torch.zeros(0, 3))
    run.shard(model)

    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return run.train(model, loss=lambda s: run.loss(model, s) + model.empty.sum(), before_step=clip)


def test_two_dtypes_in_a_unit_and_an_integer_buffer():
    def program(run):
        model = Net()
        model.scale = nn.Parameter(torch.tensor(0.5, dtype=torch.float32))
        model.register_buffer("count", torch.arange(3))
        return run.train(run.shard(model))

    check_same(program, 1e-5)


@same
def test_a_weight_that_no_rank_uses(run):
    model = Net()
    model.unused = nn.Linear(3, 7)
    optimizer = torch.optim.AdamW(run.shard(model).parameters(), 0.1, weight_decay=0.5)
    run.train(model, optimizer)
    assert model.unused.weight.grad is None
    return model, len(optimizer.state)


def test_small_adapters_on_frozen_blocks():
    peaks = {}

    def program(run, depth):
        model = Net(depth).requires_grad_(False)
        for block in model.blocks:
            block.norm.requires_grad_(True)
        run.shard(model)
        libfsdp.init().reset_peak_stats()
        before = libfsdp.init().stats()["resident_bytes"]
        run.train(model)
        peaks.setdefault(depth, libfsdp.init().stats()["peak_resident_bytes"] - before)
        return model

    for depth in [40, 80]:
        gc.collect()
        check_same(lambda run, depth=depth: program(run, depth))
    assert 0 < peaks[80] <= peaks[40]


@same
def test_a_layer_is_unfrozen_and_another_frozen(run):
    model = Net()
    model.blocks[0].requires_grad_(False)
    optimizer = torch.optim.SGD(run.shard(model).parameters(), 0.1, momentum=0.9)
    run.train(model, optimizer)
    model.blocks[0].requires_grad_(True)
    model.blocks[1].up.weight.requires_grad = False
    return run.train(model, optimizer)


@same
def test_a_unit_twice_two_forwards_and_a_retained_graph(run):
    model = run.shard(Net())
    first = run.loss(lambda x: model(model.blocks[0](x)))
    second = run.loss(model, 1)
    first.backward(retain_graph=True)
    after_one = run.whole(model)
    second.backward()
    first.backward()
    return after_one, model


@same
def test_autograd_grad_for_inputs_and_members(run):
    model = run.shard(Net())

    def penalty(rank):
        x = batch(rank).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    (member,) = torch.autograd.grad(
        model(batch(0)).sum(), libfsdp.whole_parameter(model.first.weight)
    )
    assert all(p.grad is None for p in model.parameters())
    return member, run.train(model, loss=lambda _: run.mean(penalty))


@same
def test_a_forward_without_a_backward(run):
    model = run.shard(Net())
    model(batch(0))
    run.train(model)
    assert not run.sharded or not model.is_unsharded()
    return model


@same
def test_two_models_and_two_optimizers(run):
    generator, critic = run.shard(Block()), run.shard(Net())
    optimizers = [torch.optim.Adam(m.parameters(), 0.05) for m in (generator, critic)]
    for optimizer in optimizers * 2:
        run.train(None, optimizer, lambda s: run.loss(lambda x: critic(generator(x)), s), steps=1)
    return generator, critic


def test_an_update_between_forward_and_backward_raises():
    model = sharded_net()
    loss = model(batch(RANK)).sum()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@same
def test_a_submodule_or_another_method_is_called(run):
    model = run.shard(Net())
    return run.train(
        model, loss=lambda s: run.loss(lambda x: model.blocks[1].up(model.blocks[0].forward(x)), s)
    )


@same
def test_inference_mode_and_no_grad_around_steps(run):
    model, outputs = run.shard(Net()), []
    for mode in [torch.inference_mode, torch.no_grad, torch.inference_mode]:
        with mode():
            outputs.append(model(batch(0)))
        run.train(model, steps=1)
    return model, outputs


@same
def test_a_forward_sees_each_kind_of_write(run):
    model, outputs = run.shard(Net()), []
    other = Net().state_dict()
    writes = [
        lambda: model.load_state_dict(other),
        lambda: [p.data.mul_(0.9) for p in model.parameters()],
        lambda: nn.init.constant_(model.blocks[0].up.weight, 0.1),
        lambda: model.first.weight.data[2].zero_(),
        lambda: [tensor.mul_(1.1) for tensor in model.state_dict().values()],
    ]
    for write in [*writes, list]:
        outputs.append(model(batch(0)))
        write()
    return outputs, run.train(model)


@same
def test_groups_by_dim_and_by_name(run):
    model = run.shard(Net())
    decays = [p for name, p in model.named_parameters() if p.dim() >= 2 and "head" not in name]
    others = [p for p in model.parameters() if all(p is not q for q in decays)]
    groups = [{"params": decays, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    return run.train(model, torch.optim.AdamW(groups, 0.05))


@same
def test_containers_and_recurrent_layers(run):
    class Containers(nn.Module):
        def __init__(self):
            super().__init__()
            self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in range(2))
            self.named = nn.ParameterDict({"bias": torch.randn(WIDTH)})
            self.parts = nn.ModuleDict({"block": Block(), "lstm": nn.LSTM(WIDTH, 8)})
            self.attention = nn.TransformerEncoderLayer(8, 2, 9, dropout=0)

        def forward(self, x):
            for weight in self.listed:
                x = x @ weight.view(WIDTH, -1) + self.named["bias"]
            return self.attention(self.parts["lstm"](self.parts["block"](x))[0])[:, 0]

    model = run.shard(Containers())
    return run.train(model, torch.optim.SGD(model.parameters(), 0.1))


@same
def test_all_start_from_rank_0(run):
    torch.manual_seed(RANK if run.sharded else 0)
    model = Net()
    model.register_buffer("noise", torch.randn(3), persistent=False)
    return run.shard(model), model.noise


def test_ranks_with_different_models_are_told():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4 + RANK))
    with refused(r"1\.weight"):
        libfsdp.fully_shard(model)
    assert not libfsdp.annotations.is_managed(model)
    assert model[1](torch.ones(3)).shape == (4 + RANK,)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_every_rank_raises_and_retries(where):
    def program(run):
        model = run.train(run.shard(Net()))

        def fail(*_):
            raise ValueError("as planned")

        module = model.blocks[0].down
        register = (
            module.register_forward_hook
            if where == "forward"
            else module.register_full_backward_hook
        )
        with register(fail), pytest.raises(ValueError, match="as planned"):
            run.loss(model).backward()
        return run.train(model)

    check_same(program)


def test_a_dropped_model_frees_everything_without_the_collector():
    def live_bytes():
        libfsdp.collectives.barrier()
        return libfsdp.init().stats()["live_bytes"]

    gc.collect()
    before = live_bytes()
    gc.disable()
    try:
        model = sharded_net()
        Run(sharded=True).loss(model).backward()
        assert live_bytes() > before
        del model
        assert live_bytes() <= before
    finally:
        gc.enable()


def test_each_rank_keeps_its_share():
    model = libfsdp.fully_shard(nn.Linear(60, 60, bias=False))
    (shard,) = model.parameters()
    assert type(shard) is nn.Parameter
    assert shard.to_local().shape == (60 // libfsdp.init().size(), 60)
    assert_close(libfsdp.full_tensor(shard), libfsdp.whole_parameter(shard).detach())
