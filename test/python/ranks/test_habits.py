import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import libfsdp
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from parity import (
    DEVICE,
    RANK,
    SIZE,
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


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_stock_clipping(foreach, order):
    def program(run):
        model, norms = run.shard(Net()), []

        def clip():
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, order, foreach=foreach))
            nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)

        return run.train(model, before_step=clip), norms

    check_same(program)


def test_stock_clipping_gathers_no_gradient():
    model = sharded_net()
    Run(sharded=True).loss(model).backward()
    before = libfsdp.init().stats()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    assert libfsdp.init().stats()["all_reduce_bytes"] == before["all_reduce_bytes"]
    assert libfsdp.init().stats()["votes"] == before["votes"] + 1


@same
def test_a_loop_over_gradient_norms(run):
    model = run.shard(Net())
    run.loss(model).backward()
    return [p.grad.norm().item() for p in model.parameters()], model.first.weight.grad.abs().max()


@same
def test_a_penalty_over_parameters(run):
    model = run.shard(Net())
    penalty = lambda: sum(p.square().sum() for p in model.parameters())  # noqa: E731
    return run.train(model, loss=lambda s: run.loss(model, s) + 0.1 * penalty()), penalty()


@same
def test_initializers_through_apply(run):
    def initialize(module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
        if isinstance(module, Block):
            nn.init.orthogonal_(module.up.weight)

    return run.train(run.shard(Net()).apply(initialize))


@same
def test_a_normal_fill_through_parameters(run):
    model = run.shard(nn.Linear(WIDTH, 7))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model


@pytest.mark.parametrize("rows", [12, 13])
@pytest.mark.parametrize("name", ["xavier_normal_", "xavier_uniform_", "orthogonal_", "eye_"])
def test_an_initializer_that_reads_a_shards_shape_takes_rank_0s_draws(name, rows):
    def program(run):
        model = run.shard(nn.Linear(8, rows, bias=False))
        torch.manual_seed(RANK if run.sharded else 0)
        getattr(nn.init, name)(model.weight)
        return model

    check_same(program)


@pytest.mark.parametrize("index", [slice(7), (slice(0, 7), slice(None)), 8, -1])
def test_rows_picked_by_an_index(index):
    def program(run):
        model = run.shard(nn.Linear(8, 11, bias=False))
        (parameter,) = model.parameters()
        read = parameter.detach()[index].clone()
        parameter.data[index] = 0
        return read, model

    check_same(program)


@same
def test_gradients_for_parameters(run):
    model = run.shard(Net())
    if not run.sharded:
        return torch.autograd.grad(run.loss(model), list(model.parameters()))
    with refused(r"Call libfsdp\.grad"):
        torch.autograd.grad(run.loss(model), list(model.parameters()))
    return libfsdp.grad(run.loss(model), model.parameters())


@same
def test_hooks_on_parameters_see_the_reduced_gradient(run):
    model = Net()
    early = model.head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    run.shard(model)
    model.first.weight.register_hook(lambda grad: grad / grad.norm())
    for parameter in model.blocks.parameters():
        parameter.register_hook(torch.sign)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run.train(model, optimizer)
    early.remove()
    return run.train(model, optimizer)


@pytest.mark.parametrize("hooks_on", ["rank 0", "all ranks"])
def test_rank_0_logs_from_hooks(hooks_on):
    def program(run):
        model, seen = run.shard(Net()), []

        def log_gradient(gradient):
            if RANK == 0:
                flat = gradient.detach().cpu().reshape(-1)
                seen.append([flat.abs().max().item(), flat[flat.isfinite()].histc(4)])

        def log_parameter(p):
            if RANK == 0:
                seen.append([(p.grad * p.detach()).sum().item(), p.detach().std().cpu()])

        if RANK == 0 or hooks_on == "all ranks":
            model.first.weight.register_hook(log_gradient)
            model.blocks[1].up.weight.register_hook(log_gradient)
            model.blocks[0].up.bias.register_post_accumulate_grad_hook(log_parameter)
        run.train(model, before_step=lambda: run.loss(model, 7).backward())
        assert len(seen) == (18 if RANK == 0 else 0)
        return model, sorted(seen, key=lambda entry: entry[0])

    check_same(program)


@same
def test_an_optimizer_in_a_post_accumulate_hook(run):
    model = run.shard(Net())
    optimizers = {p: torch.optim.Adam([p], 0.05) for p in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for step in range(3):
        model.zero_grad()
        run.loss(model, step).backward()
    return model


@same
def test_functional_call(run):
    model, other = run.shard(Net()), dict(Net().named_parameters())
    swapped = torch.func.functional_call(model, other, batch(0))
    shifted = {name: p * 0.9 for name, p in model.named_parameters()}
    run.loss(lambda x: torch.func.functional_call(model, shifted, x)).backward()
    return swapped, run.whole(model), run.train(model)


@same
def test_an_optimizer_from_before_sharding(run):
    model = Net()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    run.train(run.shard(model), optimizer)
    assert optimizer.param_groups[0]["params"][0] is next(model.parameters())
    return model


@same
def test_a_step_by_hand_on_attributes(run):
    model = run.shard(Net())
    for step in range(2):
        run.loss(model, step).backward()
        with torch.no_grad():
            model.first.weight -= 0.1 * model.first.weight.grad
        model.first.weight.grad = None
    return model


def test_a_parameter_in_no_unit_is_named():
    model = Net()
    libfsdp.fully_shard(model.blocks)
    with refused("in no unit"):
        Run(sharded=True).train(model, torch.optim.SGD(model.parameters(), 0.1))


@same
def test_to_the_same_device_changes_nothing(run):
    model = run.shard(nn.Sequential(Block(), nn.LSTM(WIDTH, 5)))
    loss = lambda step: run.loss(lambda x: model(x)[0], step)  # noqa: E731
    run.train(model, loss=loss)
    return run.train(model.to(DEVICE).double(), loss=loss)


@pytest.mark.cpu
def test_moving_shards_to_torchs_shared_memory_is_refused():
    with refused("full_tensor"):
        sharded_net().share_memory()


@same
def test_a_deep_copy_is_sharded_and_trains_by_itself(run):
    model = Net()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    model.head.bias.requires_grad = False
    run.train(run.shard(model))
    model.zero_grad()
    twin, part = copy.deepcopy(model), copy.deepcopy(model.blocks)
    assert [p.shape for p in twin.parameters()] == [p.shape for p in model.parameters()]
    assert len(twin._forward_hooks) == len(model._forward_hooks)
    return model, run.train(twin), run.train(part)


@same
def test_deep_copies_of_gradients_parameters_and_an_optimizer(run):
    model = run.shard(Net())
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    run.train(model, optimizer)
    kept = copy.deepcopy([[p, p.grad, p.data] for p in model.parameters()])
    twins_optimizer, twin = copy.deepcopy((optimizer, model))
    sums = [tensor.square().sum() for tensors in kept for tensor in tensors]
    return sums, run.train(twin, twins_optimizer), model


@same
def test_a_slice_of_a_sharded_sequential_is_a_plain_one(run):
    model = run.shard(nn.Sequential(Block(), Block()))
    assert type(model[:1]) is nn.Sequential
    return run.train(copy.deepcopy(model[:1])[0])


@same
def test_function_transforms_and_export(run):
    model = run.shard(Net(6))
    slope = torch.func.grad(lambda x: model(x).sum())(batch(0))
    jacobian = torch.func.jacrev(model)(batch(0))
    if run.sharded:
        with refused("can't be exported"):
            torch.export.export(model, (batch(0),))
    return slope, jacobian, run.train(model)


@same
def test_an_averaged_model(run):
    model = run.shard(Net())
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
    run.train(model, before_step=lambda: averaged.update_parameters(model))
    return averaged.module


@pytest.mark.parametrize("how", ["torch", "safetensors", "deepcopy", "numpy"])
def test_a_state_dict_has_whole_tensors(how):
    def program(run):
        model = run.train(run.shard(Net(8)))
        state = model.state_dict()
        if how == "torch":
            torch.save({name: t.detach().cpu() for name, t in state.items()}, file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()))
        elif how == "safetensors":
            state = safetensors.torch.load(safetensors.torch.save(state))
        elif how == "numpy":
            state = {name: torch.from_numpy(t.cpu().numpy()) for name, t in state.items()}
        state = copy.deepcopy(state) if how == "deepcopy" or not run.sharded else state
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        return run.train(model), state

    check_same(program)


@pytest.mark.parametrize("others_wait", [False, True])
def test_rank_0_alone_saves_a_state_dict(others_wait):
    def program(run):
        model, file = run.train(run.shard(Net())), io.BytesIO()
        if RANK == 0:
            torch.save(model.state_dict(), file)
        if others_wait:
            dist.barrier()
        return run.train(model), RANK == 0 and torch.load(io.BytesIO(file.getvalue()))

    check_same(program)


def test_torchs_barrier_beside_a_call_for_every_rank_and_on_another_thread():
    model = sharded_net()
    with refused("full_state_dict"):
        libfsdp.full_state_dict(model) if RANK == 0 else dist.barrier()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dist.barrier).result()


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    def program(run):
        model, other = run.shard(Net()), run.train(run.shard(Net()))
        model.load_state_dict(Net().state_dict(), assign=assign)
        loaded = run.whole(run.train(model))
        model.zero_grad()
        model.load_state_dict(other.state_dict())
        return loaded, model

    check_same(program)


def test_a_load_of_other_shapes_or_values_is_refused():
    model = sharded_net()
    with pytest.raises(RuntimeError, match=r"first\.bias.*\[2\], and the parameter \[6\]"):
        model.load_state_dict({"first.bias": torch.zeros(2)}, strict=False)
    with refused("digest"):
        model.load_state_dict({"first.bias": torch.full([WIDTH], RANK)}, strict=False)


def test_a_sharded_module_is_not_pickled():
    model = sharded_net()
    for module in [model, model.first]:
        with refused("save_checkpoint"):
            pickle.dumps(module)


@same
def test_an_optimizers_own_state_dict(run):
    plain = Net()
    whole = torch.optim.Adam(plain.parameters(), 0.05)
    Run(sharded=False).train(plain, whole)
    model = run.shard(Net())
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(whole.state_dict())
    run.train(model, optimizer)
    assert all(state["exp_avg"].shape == p.shape for p, state in optimizer.state.items())
    kept = copy.deepcopy(optimizer.state_dict())
    run.train(model, optimizer)
    optimizer.load_state_dict(kept)
    return run.train(model, optimizer)


def test_a_manual_all_reduce_is_refused():
    model = sharded_net()
    Run(sharded=True).loss(model).backward()
    with refused("Remove the call"):
        dist.all_reduce(model.first.weight.grad)


@same
def test_synchronized_batch_norm(run):
    model = nn.Sequential(
        nn.Linear(WIDTH, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 1)
    )
    run.shard(model, sync_batch_norm=True)
    return run.train(
        model, loss=lambda s: model(torch.cat([batch(r, s) for r in run.ranks])).square().mean()
    )


def test_batch_norm_that_is_not_synchronized():
    model, plain = libfsdp.fully_shard(nn.BatchNorm1d(WIDTH)), nn.BatchNorm1d(WIDTH)
    assert_close(model(batch(RANK)), nn.BatchNorm1d(WIDTH)(batch(RANK)))
    plain(batch(0))
    assert_close(libfsdp.full_state_dict(model), dict(plain.state_dict()))
    with refused("can't synchronize BatchNorm1d"):
        libfsdp.fully_shard(nn.BatchNorm1d(SIZE, affine=False), sync_batch_norm=True)


@same
def test_another_thread_gets_an_error_or_a_plain_copy(run):
    model, plain = run.train(run.shard(Net())), Net()
    with ThreadPoolExecutor(1) as pool:
        if run.sharded:
            with refused(r"libfsdp\.refresh_copy"):
                pool.submit(model, batch(0)).result()
            libfsdp.refresh_copy(plain, model)
        output = pool.submit(plain if run.sharded else model, batch(0)).result()
    return output, run.train(model)


@same
def test_new_tensors_like_a_parameter(run):
    model = run.shard(Net())
    likes = [model.first.weight, next(model.parameters()).data]
    return [[like.new_tensor([1, 2]), like.new(2, 3).zero_()] for like in likes]


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_training_goes_on_after_ctrl_c(place):
    def interrupt(*_):
        raise KeyboardInterrupt

    def program(run):
        model = run.shard(Net(), mp_policy=libfsdp.MixedPrecisionPolicy(output_dtype=torch.float64))
        layer = model.blocks[1].down
        register = (
            layer.register_forward_hook if place == "forward" else layer.register_full_backward_hook
        )
        with register(interrupt), pytest.raises(KeyboardInterrupt):
            run.loss(model).backward()
        assert layer.weight is next(layer.parameters())
        model.head = nn.Linear(WIDTH, 2)  # A model in mid-forward would not take it.
        return run.train(model)

    check_same(program)
