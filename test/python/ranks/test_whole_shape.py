"""Programs that take parameters, their gradients and optimizer state for whole tensors."""

import io

import libfsdp
import pytest
import torch
import torch.distributed as dist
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
from torch.utils.checkpoint import checkpoint


@same
def test_shapes_counts_and_what_is_computed_from_them(run):
    model = run.shard(Net())
    groups = [{"params": [p], "lr": 0.1 / p.numel()} for p in model.parameters()]

    def loss(step):
        return run.loss(model, step) + sum(p.square().sum() / p.numel() for p in model.parameters())

    run.train(model, torch.optim.Adam(groups), loss)
    return model, [[*p.shape, *p.grad.stride()] for p in model.parameters()]


@same
def test_an_attribute_is_the_entry_of_parameters_and_the_original(run):
    model = Net()
    before = model.first.weight
    run.train(run.shard(model), steps=1)
    with pytest.raises(RuntimeError):
        model(torch.ones(WIDTH + 1))
    chosen = [p for p in model.parameters() if p is before or p is model.head.bias]
    assert len(chosen) == 2
    return run.train(model, torch.optim.SGD(chosen, 0.1, weight_decay=0.5))


def test_to_local_and_full_tensor():
    model = sharded_net()
    Run(sharded=True).loss(model).backward()
    weight = model.blocks[0].up.weight
    for tensor in [weight, weight.grad, weight.grad * 2]:
        rows = tensor.to_local()
        assert libfsdp.collectives.all_reduce(torch.tensor(len(rows))) == 13
        assert_close(libfsdp.full_tensor(rows.detach(), weight), tensor.full_tensor())
        with refused("local_tensor"):
            tensor.data_ptr()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert norm.full_tensor() == norm.to_local() == norm


@same
def test_writes_through_to_local_and_data(run):
    model = run.shard(Net())
    weight, outputs = model.first.weight, []
    with torch.no_grad():
        outputs.append(model(batch(0)))
        weight.to_local().mul_(0.5)
        outputs.append(model(batch(0)))
        backup = weight.data
        weight.data = 0.5 * weight.data + 0.1
        outputs.append(model(batch(0)))
        weight.data = backup
    return outputs, run.train(model)


def test_printing_and_arrays():
    shown = []
    for run in [Run(sharded=True), Run(sharded=False)]:
        torch.manual_seed(0)
        model = run.shard(Net(1))
        model(batch(0)).sum().backward()
        weight = model.first.weight
        shown.append([repr(weight), f"{weight.grad[1:3]} {model.scale.grad:.4f}"])
        shown[-1].append(weight.grad.round(decimals=6).tolist())
        shown[-1].append(weight.detach().cpu().numpy().tobytes())
    assert shown[0] == shown[1]


@pytest.mark.cpu
def test_a_write_to_an_array_raises_or_reaches_the_shards():
    model = sharded_net()
    bias = model.first.bias
    for tensor in [bias.detach(), model.state_dict()["first.bias"]]:
        with pytest.raises(ValueError, match="read-only"):
            tensor.numpy()[:] = 1
    bias.detach().to_local().numpy()[:] = 2
    assert bias.eq(2).all()
    with libfsdp.FullParameters(model):
        model.first.bias.detach().numpy()[:] = 3
    assert bias.eq(3).all()


@pytest.mark.parametrize("alone", [False, True])
def test_torch_save_and_load(alone):
    def program(run):
        model = run.shard(Net())
        optimizer, file = torch.optim.Adam(model.parameters(), 0.05), io.BytesIO()
        run.train(model, optimizer)
        if RANK == 0 or not alone:
            tensors = [[p, p.grad] for p in model.parameters()]
            torch.save([model.state_dict(), optimizer.state_dict(), tensors], file)
        dist.barrier()
        saved = [file.getvalue()]
        if alone:
            dist.broadcast_object_list(saved)
        weights, state, tensors = torch.load(io.BytesIO(saved[0]))
        model = run.shard(Net())
        optimizer = torch.optim.Adam(model.parameters())
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return run.train(model, optimizer), tensors

    check_same(program)


@same
def test_rank_0_alone_logs_weights_and_gradients(run):
    model = run.train(run.shard(Net()))
    weight = model.first.weight
    logged = RANK == 0 and [weight.data.abs().max(), weight.grad.norm(), weight.grad.std()]
    dist.barrier()
    return logged, run.train(model)


@same
def test_a_new_layer_from_a_copy_of_a_shard(run):
    model, layer = run.shard(Net()), nn.Linear(WIDTH, WIDTH)
    layer.weight = nn.Parameter(model.first.weight.data.clone())
    return run.train(run.shard(layer))


def test_a_checkpoint_inside_a_unit_sees_the_forwards_dtypes(single_precision):
    class Inside(Block):
        def forward(self, x):
            return checkpoint(lambda x: (x * self.norm.weight.exp()).tanh(), x, use_reentrant=False)

    model = Inside()
    libfsdp.fully_shard(model, mp_policy=libfsdp.MixedPrecisionPolicy(torch.bfloat16))
    model(batch(0)).sum().backward()
    assert model.norm.weight.dtype == model.norm.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("fault", ["factor", "tensor", "rate", "skip"])
def test_ranks_that_update_differently_are_told(fault):
    model = sharded_net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + 0.1 * RANK * (fault == "rate"))
    Run(sharded=True).loss(model).backward()
    if fault in ("factor", "tensor"):
        model.head.weight.grad /= 10 + RANK if fault == "factor" else torch.tensor(10.0 + RANK)
    if fault != "skip" or RANK == 0:
        optimizer.step()
    with refused("have not updated parameter"):
        libfsdp.full_state_dict(model)


def test_a_parameter_in_no_unit_with_an_optimizer_of_its_own():
    model = Net()
    libfsdp.fully_shard(model.blocks)
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model.blocks, model.head)]
    Run(sharded=True).loss(model).backward()
    optimizers[0].step()
    with refused("in no unit"):
        optimizers[1].step()
