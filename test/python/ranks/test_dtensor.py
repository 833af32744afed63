"""Code that was written for FSDP2, and so takes a shard for a DTensor."""

import copy

import libfsdp
import pytest
import torch
import torch.distributed as dist
from parity import (
    DEVICE,
    RANK,
    SIZE,
    WIDTH,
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
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def trained(**options):
    model = sharded_net(**options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return Run(sharded=True).train(model, optimizer), optimizer


@pytest.mark.parametrize("kind", ["default", "named", "hybrid", "ours", "copies"])
def test_every_kind_of_state_has_the_rows_that_its_mesh_and_placements_say(kind):
    copies = 2 if SIZE == 4 else 1
    mesh, placements = {
        "default": lambda: (None, (Shard(0),)),
        "named": lambda: (init_device_mesh(DEVICE, (SIZE,), mesh_dim_names=("dp",)), (Shard(0),)),
        "hybrid": lambda: (
            init_device_mesh(DEVICE, (copies, SIZE // copies), mesh_dim_names=("a", "b")),
            (Replicate(), Shard(0)),
        ),
        "ours": lambda: (libfsdp.Mesh(copies), (Replicate(),) * (copies - 1) + (Shard(0),)),
        "copies": lambda: (libfsdp.Mesh(shard=1), (Replicate(),)),
    }[kind]()
    model, optimizer = trained(mesh=mesh)
    state = model.state_dict()
    for name, p in model.named_parameters():
        for tensor in [
            p,
            p.detach(),
            p.grad,
            p.grad * 2,
            optimizer.state[p]["exp_avg"],
            state[name],
        ]:
            assert isinstance(tensor, DTensor)
            assert kind not in ("named", "hybrid") or tensor.device_mesh is mesh
            whole = tensor.detach().full_tensor()
            assert type(whole) is torch.Tensor and not isinstance(whole, DTensor)
            everywhere = [Replicate()] * len(placements)
            assert_close(tensor.detach().redistribute(placements=everywhere).to_local(), whole)
            if p.dim() > 0:
                assert tensor.placements == placements
                expected = distribute_tensor(
                    whole, tensor.device_mesh, placements, src_data_rank=None
                )
                assert_close(tensor.detach().to_local(), expected.to_local())


def test_what_has_not_the_parameters_shape_is_no_dtensor():
    model = sharded_net()
    weight = model.blocks[0].up.weight
    for tensor in [torch.ones(2), nn.Linear(1, 1).weight, weight.detach().t(), weight.detach()[0]]:
        assert not isinstance(tensor, DTensor)
        assert tensor.__class__ is type(tensor)
        assert not hasattr(tensor, "placements")
    seen = []
    model.blocks[0].up.register_forward_hook(
        lambda m, *_: seen.append(isinstance(m.weight, DTensor))
    )
    model(batch(0))
    assert seen == [False]
    assert isinstance(weight, nn.Parameter)
    plain = torch.ones(2)
    plain.placements = "its own"
    assert plain.placements == "its own"


def test_a_step_runs_none_of_dtensors_code(monkeypatch):
    model, optimizer = trained()
    monkeypatch.setattr(DTensor, "_op_dispatcher", None)
    monkeypatch.setattr(DTensor, "__init__", None)
    before = libfsdp.full_state_dict(model)
    Run(sharded=True).train(
        model, optimizer, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1)
    )
    assert not libfsdp.full_state_dict(model)["head.weight"].equal(before["head.weight"])


@same
def test_pytorchs_own_dtensors_are_written_to_shards(run):
    model = run.shard(Net())
    up, down, first = model.blocks[0].up.weight, model.blocks[0].down.weight, model.first.weight

    def like(p, placement):
        values = torch.arange(p.numel(), dtype=p.dtype).view(p.shape).sin()
        return distribute_tensor(values, p.device_mesh, [placement]) if run.sharded else values

    with torch.no_grad():
        up.copy_(like(up, Shard(0)))
        down.add_(like(down, Shard(1)))
        first.data = like(first, Shard(0))
    model.load_state_dict(
        {"blocks.1.up.weight": like(up, Replicate()), "blocks.1.down.weight": like(down, Shard(1))},
        strict=False,
    )
    return run.train(model)


@same
def test_a_function_of_the_local_rows_goes_back_through_from_local(run):
    model = run.shard(Net())
    run.loss(model).backward()
    with torch.no_grad():
        for p in (p for p in model.parameters() if p.dim() > 0):
            update = (p.grad.to_local() if run.sharded else p.grad).tanh()
            if run.sharded:
                update = DTensor.from_local(
                    update, p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
                )
            p.sub_(update)
    return model


@same
def test_a_gradient_flows_through_redistribute(run):
    model = run.shard(Net())
    weight = model.first.weight
    whole = weight.redistribute(placements=[Replicate()]).to_local() if run.sharded else weight
    (run.loss(model) + whole.square().sum()).backward()
    return model


def test_a_shard_is_not_written_to_one_of_pytorchs_own():
    weight = sharded_net().first.weight.detach()
    real = distribute_tensor(torch.zeros(WIDTH, WIDTH), weight.device_mesh, weight.placements)
    with refused("PyTorch's own DTensors"):
        real.copy_(weight)
    assert_close(
        real.copy_(weight.redistribute(placements=weight.placements)).full_tensor(),
        weight.full_tensor(),
    )


@same
def test_a_unit_is_torchs_fsdp_module(run):
    model = run.shard(Net(), shard_placement_fn=lambda p: Shard(0) if p.dim() else None)
    units = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    assert len(units) == (3 if run.sharded else 0)
    for unit in units:
        unit.set_gradient_divide_factor(1.0)
    (run.loss(model) / (SIZE if run.sharded else 1)).backward()
    return model, type(copy.deepcopy(model).blocks[:1]) is nn.Sequential and torch.ones(1)


def test_torchs_own_functions_take_a_unit():
    model = sharded_net(mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.float32))
    model.describe = lambda x: x.dtype
    fsdp.register_fsdp_forward_method(model, "describe")
    assert model.describe(batch(0)) == torch.float32
    for name, method in vars(fsdp.FSDPModule).items():
        if callable(method) and not name.startswith("_"):
            assert getattr(libfsdp.FSDPModule, name) is not method, name


def test_streamed_weights_are_those_of_the_state_dict():
    model = Net()
    model.register_buffer("count", torch.tensor(RANK))
    model.blocks[1].down.weight = model.blocks[0].down.weight
    Run(sharded=True).train(Run(sharded=True).shard(model))
    for dtype in [None, torch.bfloat16]:
        expected = {
            name: t.to(dtype if t.is_floating_point() else None, copy=True)
            for name, t in model.state_dict().items()
        }
        streamed = dict(libfsdp.stream_weights(model, dtype=dtype))
        Run(sharded=True).train(model, steps=1)
        assert not any(isinstance(t, DTensor) for t in streamed.values())
        assert_close(streamed, expected, 0)


def assign_rows(layer, name, whole):
    """As a loader does that reads only this rank's rows."""
    old = getattr(layer, name)
    rows = distribute_tensor(whole, old.device_mesh, old.placements).to_local()
    assert old._local_tensor.shape == rows.shape
    value = DTensor.from_local(
        rows, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
    )
    parameter = nn.Parameter(value, requires_grad=name != "bias")
    parameter.is_loaded = True
    setattr(layer, name, parameter)
    return parameter


@pytest.mark.parametrize("device", ["meta", DEVICE])
def test_a_loader_assigns_dtensors_in_the_place_of_the_parameters(device):
    def program(run):
        plain = Net()
        if not run.sharded:
            for name, parameter in plain.named_parameters():
                parameter.requires_grad_(not name.endswith("bias"))
            return run.train(plain)
        with torch.device(device):
            model = Net()
        run.shard(model)
        assert model.first.weight.to_local().is_meta == (device == "meta")
        assigned = [
            assign_rows(model.get_submodule(path), name, whole.detach())
            for path, layer in plain.named_modules()
            for name, whole in layer.named_parameters(recurse=False)
        ]
        assert all(p.is_loaded for p in model.parameters())
        assert device != "meta" or all(isinstance(p, DTensor) for p in model.parameters())
        return run.train(model, torch.optim.AdamW(assigned, 0.05))

    check_same(program)


def test_tied_layers_that_are_assigned_different_dtensors_come_apart():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    libfsdp.fully_shard(model)
    for value, layer in enumerate(model, 1):
        assign_rows(layer, "weight", torch.full((WIDTH, WIDTH), float(value)))
    assert [layer.weight.full_tensor().mean().item() for layer in model] == [1, 2]


@same
def test_averaging_the_gradient_of_a_later_parameter_by_hand_changes_nothing(run):
    model = run.shard(Net())
    model.head = nn.Linear(WIDTH, 1)
    if run.sharded:
        model.head.weight.register_post_accumulate_grad_hook(
            lambda p: dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        )
    return run.train(model)


def test_fsdp2s_private_state_is_refused_by_name():
    with pytest.raises(AttributeError, match=r"libfsdp.*private state"):
        _ = libfsdp.fully_shard.state(sharded_net())._state_ctx
