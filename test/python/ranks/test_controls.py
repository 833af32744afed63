"""`fully_shard`'s arguments, the module's methods, comm hooks and collectives."""

import contextlib
import copy
import inspect

import libfsdp
import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as fsdp2
from libfsdp import collectives, default_comm_hooks, wrap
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
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate


def units_of(model):
    return [name for name, m in model.named_modules() if isinstance(m, libfsdp.FSDPModule)]


def test_every_argument_and_method_of_fsdp2_is_there():
    theirs = inspect.signature(fsdp2.fully_shard).parameters
    assert set(theirs) <= set(inspect.signature(libfsdp.fully_shard).parameters)
    assert {name for name in dir(fsdp2.FSDPModule) if name[0] != "_"} <= set(
        dir(libfsdp.FSDPModule)
    )


@pytest.mark.parametrize("shards", [n for n in range(1, SIZE + 1) if SIZE % n == 0] + [None])
def test_a_device_mesh(shards):
    mesh = init_device_mesh(DEVICE, (SIZE // shards, shards) if shards else (SIZE,))

    def program(run):
        model = run.shard(Net(), mesh=mesh, reshard_after_forward=False)

        def clip():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        return run.train(model, before_step=clip)

    check_same(program)
    (shard,) = libfsdp.fully_shard(nn.Linear(4, 12, bias=False), mesh=mesh).parameters()
    assert len(shard.to_local()) == 12 // (shards or SIZE)


def test_a_mesh_that_is_sliced_from_a_larger_one():
    parts = 2 if SIZE % 2 == 0 else 1
    names = ("copies", "shards", "parts")
    mesh = init_device_mesh(DEVICE, (1, SIZE // parts, parts), mesh_dim_names=names)
    model = libfsdp.fully_shard(nn.Linear(4, 12, bias=False), mesh=mesh["copies", "shards"])
    model(torch.full([4], float(RANK))).sum().backward()
    mean = torch.arange(float(RANK % parts), SIZE, parts).mean()
    assert_close(libfsdp.full_tensor(model.weight.grad), mean.expand(12, 4))


def test_a_mesh_of_some_of_the_ranks():
    mesh = DeviceMesh(DEVICE, [0, 1] if SIZE > 2 else [0])
    if mesh.get_coordinate() is not None:
        model = libfsdp.fully_shard(nn.Linear(4, 12, bias=False), mesh=mesh)
        model(torch.full([4], float(RANK))).sum().backward()
        mean = (mesh.size() - 1) / 2
        assert_close(libfsdp.full_tensor(model.weight.grad), torch.full([12, 4], mean))
    dist.barrier()


@same
def test_a_list_of_modules_is_one_unit(run):
    model = Net()
    if run.sharded:
        libfsdp.fully_shard([model.first, model.head])
        model.first.unshard()
        assert model.head.is_unsharded()
        assert "Linear + Linear" in libfsdp.fully_shard(model).unit_table()
    return run.train(copy.deepcopy(model))


def test_ignored_parameters_and_modules_stay_as_they_are():
    model = Net()
    scale = model.scale
    libfsdp.fully_shard(model, ignored_params={scale}, ignored_modules=[model.head])
    twin = copy.deepcopy(model)
    for each in [model, twin]:
        Run(sharded=True).train(each)
        assert [p.shape for p in each.head.parameters()] == [(1, WIDTH), (1,)]
        assert len(set(collectives.all_gather(each.scale.grad).tolist())) == SIZE
        assert not libfsdp.annotations.is_managed(each.head)
    assert next(model.parameters()) is scale


@pytest.mark.parametrize("when", ["before", "after"])
def test_post_accumulate_hooks_run_and_an_ignored_parameter_stays_ignored(when):
    model, seen = Net(), {}

    def add_hooks():
        for name in ["scale", "first.weight"]:
            model.get_parameter(name).register_post_accumulate_grad_hook(
                lambda p, name=name: seen.setdefault(name, []).append(p.grad.sum().item())
            )

    if when == "before":
        add_hooks()
    libfsdp.fully_shard(model, ignored_params={model.scale})
    if when == "after":
        add_hooks()
    model.head = nn.Linear(WIDTH, 1)  # The next forward looks for what to shard.
    Run(sharded=True).train(model, steps=2)
    for name, different in [("scale", SIZE), ("first.weight", 1)]:
        assert len(seen[name]) == 2
        assert len(set(collectives.all_gather(torch.tensor(seen[name][-1])).tolist())) == different


@pytest.mark.parametrize(
    ("policy", "picked"),
    [
        (wrap.by_type(Block), ["blocks.0", "blocks.1"]),
        (wrap.by_size(80), ["blocks.0.up", "blocks.0", "blocks.1.up", "blocks.1"]),
        (wrap.by_name("**.down"), ["blocks.0.down", "blocks.1.down"]),
        (wrap.custom(lambda c: c.path == "first" and {"mesh": libfsdp.Mesh(shard=1)}), ["first"]),
    ],
)
def test_a_wrap_policy(policy, picked):
    def program(run):
        model = run.shard(Net(), units=(), auto_wrap=policy)
        assert not run.sharded or sorted(units_of(model)) == sorted(["", *picked])
        twin = copy.deepcopy(model)
        assert units_of(twin) == units_of(model)
        assert picked != ["first"] or len(next(twin.first.parameters())) == WIDTH
        return run.train(model), run.train(twin)

    check_same(program)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shard_placement_fn": lambda _: Replicate()}, "shard_placement_fn"),
        ({"dp_mesh_dims": object()}, "dp_mesh_dims"),
        ({"mp_policy": torch.bfloat16}, "expected a MixedPrecisionPolicy"),
        ({"mp_policy": fsdp2.MixedPrecisionPolicy(torch.int8)}, "param_dtype is torch.int8"),
        ({"mp_policy": libfsdp.MixedPrecisionPolicy(exempt_inputs="rope")}, "exempt_inputs"),
        ({"offload_policy": True}, "expected a CPUOffloadPolicy"),
        ({"mesh": (1, 2)}, "mesh is"),
        ({"mesh": libfsdp.Mesh(shard=7)}, "doesn't fit"),
        ({"reshard_after_forward": "yes"}, "reshard_after_forward"),
        ({"reshard_after_forward": 7}, "reshard_after_forward"),
        ({"ignored_params": ["head.weight"]}, "ignored_params"),
        ({"auto_wrap": Block}, "auto_wrap"),
        ({"auto_wrap": wrap.by_type(nn.LSTM)}, r"by_type\(LSTM\) matches no module"),
        ({"auto_wrap": wrap.custom(lambda c: {"world": None})}, "and not world"),
    ],
)
def test_a_bad_argument_is_refused_by_name_and_changes_nothing(options, words):
    model = Net()
    with pytest.raises(libfsdp.UsageError, match=words):
        libfsdp.fully_shard(model, **options)
    assert type(model) is Net
    defaults = {
        "mp_policy": libfsdp.MixedPrecisionPolicy(),
        "offload_policy": libfsdp.OffloadPolicy(),
    }
    assert libfsdp.fully_shard(model, **defaults) is model


def test_a_bad_module_is_refused():
    model = sharded_net()
    with refused("sharded already"):
        libfsdp.fully_shard(model)
    with refused("children before their parent"):
        libfsdp.fully_shard(model.head)
    with refused("UninitializedParameter"):
        libfsdp.fully_shard(nn.LazyLinear(3))
    with refused("expected a torch.nn.Module"):
        libfsdp.fully_shard(model.parameters())
    with refused("set_all_reduce_hook is not supported: call register_comm_hook"):
        model.set_all_reduce_hook(print)


@pytest.mark.parametrize("how", ["setter", "scope"])
def test_accumulation_without_sync(how):
    def program(run):
        model = run.shard(Net())
        before = libfsdp.init().stats()["reductions"]
        for step in range(3):
            if run.sharded and how == "setter":
                model.set_requires_gradient_sync(step == 2)
                model.set_is_last_backward(step == 2)
            put_off = run.sharded and how == "scope" and step < 2
            with libfsdp.no_sync(model) if put_off else contextlib.nullcontext():
                run.loss(model, step).backward()
        assert libfsdp.init().stats()["reductions"] - before == (3 if run.sharded else 0)
        return model

    check_same(program)


@same
def test_the_setters(run):
    model = run.shard(Net(3))
    if run.sharded:
        model.set_reshard_after_forward(False)
        model.set_reshard_after_backward(False)
        model.set_gradient_divide_factor(2 * SIZE, recurse=True)
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1], model.blocks[2]])
        model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1]])
        model.unshard(async_op=True).wait()
    (run.loss(model) / (1 if run.sharded else 2)).backward()
    if run.sharded:
        assert model.blocks[1].is_unsharded()
        model.blocks[1].reshard()
        assert not model.blocks[1].is_unsharded()
    return model


@same
def test_our_clipping(run):
    model = run.shard(Net())
    run.loss(model).backward()
    if run.sharded:
        return libfsdp.clip_grad_norm(model, 0.1), model
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1), model


def test_full_parameters_and_the_local_scope():
    model = libfsdp.fully_shard(nn.Linear(4, 12, bias=False))
    with libfsdp.FullParameters(model):
        if RANK == SIZE - 1:
            whole = next(model.parameters()).data
            whole.numpy().fill(2) if DEVICE == "cpu" else whole.fill_(2)
    with pytest.raises(KeyError), libfsdp.FullParameters(model):
        nn.init.zeros_(next(model.parameters()))
        raise KeyError
    rows = next(model.parameters()).detach()
    assert rows.sum() == 96
    with libfsdp.LocalScope():
        assert rows.sum() == 96 / SIZE


def all_reduce_and_cut(bucket):
    return bucket.all_reduce(bucket.gradient()).then(bucket.own_piece)


def later(bucket):
    return libfsdp.GradFuture(bucket.reduce_scatter(bucket.gradient()).wait)


def at_once(bucket):
    return default_comm_hooks.reduce_scatter_hook(bucket).wait()


@pytest.mark.parametrize(
    "hook", [all_reduce_and_cut, later, at_once, default_comm_hooks.all_reduce_hook]
)
def test_a_comm_hook(hook):
    buckets = []

    def program(run):
        model = run.shard(Net())
        if run.sharded:
            model.register_comm_hook(lambda bucket: buckets.append(bucket) or hook(bucket))
        return run.train(model)

    check_same(program)
    assert len(buckets) == 3 * len([*Net().parameters()])  # One for each, in each of three steps.
    with refused("after its reduction"):
        buckets[0].gradient()


def test_a_compressing_hook_halves_the_bytes(single_precision):
    model, sent = sharded_net(), []
    for hook in [default_comm_hooks.bf16_compress_hook, None]:
        model.register_comm_hook(hook)
        before = libfsdp.init().stats()["reduce_scatter_bytes"]
        model(batch(RANK)).sum().backward()
        sent.append(libfsdp.init().stats()["reduce_scatter_bytes"] - before)
    assert sent[1] == 2 * sent[0] > 0


@pytest.mark.parametrize(
    ("hook", "words"), [(lambda b: 1 / 0, "ZeroDivisionError"), (str, "expected a tensor")]
)
def test_a_failing_hook_is_reported_with_its_unit(hook, words):
    world = libfsdp.init(group=dist.new_group())  # It ends its world.
    model = libfsdp.fully_shard(nn.Linear(WIDTH, 4), world=world)
    model.register_comm_hook(hook)
    with refused(f"unit Linear.*{words}"):
        model(batch(RANK)).sum().backward()


def test_collectives():
    own, ranks = torch.full([SIZE], float(RANK)), torch.arange(float(SIZE))
    assert collectives.all_reduce(own).tolist() == [ranks.sum()] * SIZE
    assert collectives.all_reduce(own[0], collectives.ReduceOp.MAX).item() == SIZE - 1
    assert_close(collectives.all_gather(own[0]), ranks)
    assert_close(collectives.reduce_scatter(ranks), torch.tensor([float(RANK * SIZE)]))
    assert collectives.wait(collectives.broadcast(own, root=1)).cpu().numpy()[0] == 1
    assert libfsdp.mean_over_ranks(RANK) == libfsdp.mean_over_ranks(own[0]) == ranks.mean()
    libfsdp.seed_ranks(5)
    assert len(set(collectives.all_gather(torch.rand([])).tolist())) == SIZE
